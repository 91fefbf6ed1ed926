"""`python -m case_studies NAME --out DIR`. Heavy imports wait until a command runs."""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from cl_interp.cli import command_line, exits_cleanly

app = command_line(
    "Test a paper's claims. Each command writes report.html and summary.json, and resumes. "
    "Under torchrun the processes share the jobs."
)
COMMANDS = {
    "face_to_forgetting": "Do forgotten features fade, overlap or turn? (arXiv 2601.22012)",
    "heads_collapse": "Deep and shallow forgetting against buffer size. (arXiv 2512.07400)",
    "plasticity": "Collapse and chaos in long streams of tasks. (NeurIPS 2025)",
    "low_rank": "Forecasting forgetting with the tangent kernel. (arXiv 2606.18024)",
    "causes": "Which of the account's causes each training method removes.",
    "prevention": "Does holding the blamed features in place prevent forgetting?",
}
Scale = StrEnum("Scale", ["smoke", "cpu", "paper"])


def _add(name: str, description: str) -> None:
    @app.command(name, help=description)
    def command(
        out: Annotated[Path, typer.Option(help="The folder to write into.", metavar="DIR")],
        scale: Annotated[
            Scale, typer.Option(help="Offline digits; small networks; or full size, for a GPU.")
        ] = Scale.smoke,
        data: Annotated[
            str | None,
            typer.Option(help="A hub name or folder for the first data set.", metavar="SOURCE"),
        ] = None,
        seeds: Annotated[
            int | None, typer.Option(min=1, max=100, help="How many seeds: 5, or 1 for smoke.")
        ] = None,
        report_only: Annotated[
            bool, typer.Option("--report-only", help="Report on the finished jobs; run none.")
        ] = False,
    ) -> None:
        with exits_cleanly():
            study = import_module(f"case_studies.{name}").STUDY
            if report_only:
                outcome = study.report(out, scale.value, seeds)
            else:
                outcome = study.run(out, scale.value, seeds, data)
            if outcome:
                print(f"{outcome.sections[0].finding}\nReport: {out / 'report.html'}")
                raise typer.Exit(1 if outcome.results.missing else 0)


for _name, _description in COMMANDS.items():
    _add(_name, _description)

if __name__ == "__main__":
    app(prog_name="python -m case_studies")
