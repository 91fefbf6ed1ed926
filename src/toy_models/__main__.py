"""`python -m toy_models NAME --out DIR`. Heavy imports wait until a command runs."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from cl_interp.cli import command_line, exits_cleanly

app = command_line(
    "Models small enough to solve. Each command writes report.html and summary.json."
)
COMMANDS = {
    "scenarios": "The best and worst cases, and each mechanism of forgetting alone.",
    "depth": "How depth couples features, with and without residual connections.",
    "superposition": "What an autoencoder in superposition forgets.",
    "bridge": "The whole pipeline on toy networks, beside the truth.",
}


def _add(name: str, description: str) -> None:
    @app.command(name, help=description)
    def command(
        out: Annotated[Path, typer.Option(help="The folder to write into.", metavar="DIR")],
        seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seeds every random draw.")] = 0,
    ) -> None:
        with exits_cleanly():
            from toy_models.reports.report import run_experiment

            run_experiment(import_module(f"toy_models.reports.{name}").report, name, out, seed)


for _name, _description in COMMANDS.items():
    _add(_name, _description)

if __name__ == "__main__":
    app(prog_name="python -m toy_models")
