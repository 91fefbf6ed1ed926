"""The `cl-interp` command. Each subcommand imports what it needs, so that `--help` is quick."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from cl_interp.errors import InputError
from cl_interp.files import write_file


def command_line(description: str) -> typer.Typer:
    """A program with plain help and plain errors."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


app = command_line("Find which features a continually trained network forgot, and how.")
StudyPath = Annotated[
    Path, typer.Argument(help="A study file, or a folder that holds a recorded study.")
]
Out = Annotated[Path, typer.Option(help="The folder for the store and the results.")]

STAGES = {
    "run": "Do the whole job. It resumes, and redoes only what its inputs outdate.",
    "record": "Check the checkpoints and fill the activation store.",
    "crosscode": "Fit the dictionaries, after any earlier stage that is out of date.",
    "analyze": "Write the accounts and analyses, after any earlier stage that is out of date.",
    "report": "Write report.html, after any earlier stage that is out of date.",
}


@contextmanager
def exits_cleanly() -> Iterator[None]:
    """End a user's mistake with a message and status 2, and Ctrl-C with status 130."""
    try:
        yield
    except (InputError, OSError) as error:
        advice = ""
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = " The disk is full. Make room and run the command again; it resumes."
        print(f"error: {error}{advice}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("\nStopped. The same command resumes from what was saved.", file=sys.stderr)
        sys.exit(130)


def _announce(result: Any, out: Path) -> None:
    from cl_interp.report.overview import overview

    lines = [result.sections[0].finding, *overview(result).remedies]
    print(*lines, f"Report: {out / 'report.html'}", sep="\n")


def _add_stage(name: str) -> None:
    @app.command(name, help=STAGES[name])
    def stage(study: StudyPath, out: Out) -> None:
        with exits_cleanly():
            from cl_interp.devices import Team
            from cl_interp.pipeline import run_until

            logging.basicConfig(format="%(message)s")
            logging.getLogger("cl_interp").setLevel(logging.INFO)

            last: Any = "report" if name == "run" else name
            result = run_until(last, study, out, team := Team.launched())
            if result and last == "report" and team.leads:
                _announce(result, out)


@app.command()
def demo(
    out: Out,
    pretrained: Annotated[
        bool,
        typer.Option(
            "--pretrained",
            help="Fine-tune an ImageNet ResNet on CIFAR-100 instead. It downloads both.",
        ),
    ] = False,
    data: Annotated[str | None, typer.Option(help="For --pretrained: a copy of CIFAR-100.")] = None,
) -> None:
    """Train a small ViT task by task on handwritten digits, offline, and report on it."""
    with exits_cleanly():
        if data and not pretrained:
            raise InputError("--data is for --pretrained. The offline demo brings its own digits.")
        from cl_interp.demo import run_demo
        from cl_interp.demo.pretrained import run_pretrained_demo

        _announce(run_pretrained_demo(out, data) if pretrained else run_demo(out), out)


for _name in STAGES:
    _add_stage(_name)


def _option(help: str) -> Any:
    return typer.Option(help=help, show_default=False)


@app.command()
def diff(
    before: Annotated[str, typer.Argument(help="A hub name, a model's folder or an adapter's.")],
    after: Annotated[str, typer.Argument(help="The same, after further training.")],
    data: Annotated[str, _option("What the first could handle: a hub name, a folder or a file.")],
    out: Out,
    config: Annotated[str | None, _option("The data set's configuration.")] = None,
    text: Annotated[str | None, _option("The column of the text.")] = None,
    prompt: Annotated[str | None, _option("A column that comes first, and is not scored.")] = None,
    image: Annotated[str | None, _option("The column of the images.")] = None,
    label: Annotated[str | None, _option("The column of a classifier's labels.")] = None,
    train_split: Annotated[str | None, _option("The split that maps are fitted to.")] = None,
    test_split: Annotated[str | None, _option("The split that is scored.")] = None,
    window: Annotated[int | None, _option("The most tokens to give the model at once.")] = None,
    tokenizer: Annotated[str | None, _option("For models that were saved without one.")] = None,
    site: Annotated[list[str] | None, _option('A layer to study, or "depth". Repeatable.')] = None,
    dictionary: Annotated[
        Path | None, _option("A sae-lens SAE's or a crosscoder's folder.")
    ] = None,
) -> None:
    """Report what a fine-tuned model lost: an image or text classifier, or a language model."""
    keys = {name: x for name, x in locals().items() if x is not None and x != []}
    with exits_cleanly():
        from cl_interp.pipeline import diff as two_models

        if site:
            keys["sites"] = keys.pop("site")
        if dictionary:
            keys["dictionary"] = {"path": dictionary}
        _announce(two_models.diff(**keys), out)


@app.command()
def inspect(
    checkpoints: list[Path],
    out: Annotated[Path | None, typer.Option(help="A new file to write the draft into.")] = None,
) -> None:
    """Say what checkpoint files hold, and print a draft study file."""
    with exits_cleanly():
        from cl_interp.checkpoints.inspection import describe

        if out is None:
            sys.stdout.buffer.write(describe(checkpoints).encode())  # TOML is UTF-8 everywhere.
        elif out.exists():
            raise InputError(f"{out} exists already. Move it, or choose another name.")
        else:
            write_file(out, describe(checkpoints, out.parent))
            print(f"Complete the lines that have comments in {out}.")


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="The folders of finished runs.")],
    out: Annotated[Path, typer.Option(help="The folder for the comparison.")] = Path("comparison"),
) -> None:
    """Set runs side by side, to see which cause a method removes. The first is the baseline."""
    with exits_cleanly():
        from cl_interp import comparison

        print(f"{comparison.compare(runs, out).finding}\nReport: {out / 'report.html'}")


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="The folder of a finished run or comparison.")],
    out: Annotated[Path | None, typer.Option(help="By default, export/ in that folder.")] = None,
    width: Annotated[float, typer.Option(help="The figures' width, in inches.")] = 3.25,
) -> None:
    """Write the figures as SVG and PDF, and the tables as CSV and LaTeX."""
    with exits_cleanly():
        from cl_interp import exporting

        files = exporting.export(folder, out, width)
        print(f"Wrote {len(files)} files into {files[0].parent}. captions.txt describes them.")


def main() -> None:
    """The entry point."""
    app(prog_name="cl-interp")
