"""From a study file to a `Study`. No model is built and no checkpoint is opened."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.hugging_face import output_names
from cl_interp.checkpoints.saved import SavedCheckpoint
from cl_interp.checkpoints.series import find_checkpoint, find_series
from cl_interp.data.columns import Columns, plain_name
from cl_interp.data.randomness import random_state_kept
from cl_interp.data.source import open_source
from cl_interp.errors import InputError
from cl_interp.plugins import load_object
from cl_interp.study.inputs import choose_preprocessing
from cl_interp.study.schema import ReplayTable, StudyFile, parse
from cl_interp.study.study import Study, Task
from cl_interp.study.tasks import build_tasks, count_tasks

_ROWS: TypeAdapter[Any] = TypeAdapter(list[NonNegativeInt] | list[list[NonNegativeInt]])


def read_study(path: Path | str) -> Study:
    """The study that a TOML file describes. Paths in it are relative to the file."""
    file = Path(path).expanduser()
    try:
        with random_state_kept():
            return _build(parse(file), file.absolute().parent)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _build(table: StudyFile, folder: Path) -> Study:
    model, data = table.model, table.data
    initial = find_checkpoint(table.initial, folder) if table.initial else None
    series = find_series(table.checkpoints, folder, count_tasks(table), initial)
    architecture = Architecture.named(
        folder, series[0], timm=model.timm, hf=model.hf, factory=model.factory, args=model.args
    )
    replay = _replay(table.replay, folder) if table.replay else None
    source = open_source(data.source, folder, data.config, domains=data.domains is not None)
    columns = Columns.find(source, data.image, data.label)
    preprocessing = choose_preprocessing(data, architecture, source, columns, folder)
    tasks, class_names, selection = build_tasks(table, source, columns, preprocessing, replay)

    def saved(path: Path, task: int) -> SavedCheckpoint:
        name = path.relative_to(folder) if path.is_relative_to(folder) else path
        return SavedCheckpoint(
            path,
            name=str(name),
            task=task,
            architecture=architecture,
            prefix=model.prefix,
            ignore=tuple(model.ignore),
            series=series,
        )

    outputs: Any = model.outputs
    if "outputs" not in model.model_fields_set:
        outputs = _outputs_by_name(series[-1], tasks, class_names, table.scenario) or outputs

    def named(value: Any) -> Any:
        """The user's own object, if the value is "file.py:name"."""
        return load_object(value, folder) if isinstance(value, str) and ":" in value else value

    dictionary = dict(table.dictionary) | {"method": named(table.dictionary.method)}
    if table.dictionary.path:
        dictionary["path"] = folder / Path(table.dictionary.path).expanduser()
    options: dict[str, Any] = table.settings() | {
        "analyses": [named(analysis) for analysis in table.analyses],
        "metric": named(table.metric),
        "dictionary": dictionary,
    }
    if table.expected_accuracy is not None:
        options["expected_accuracy"] = _fractions(table.expected_accuracy)
    return Study(
        tasks=tasks,
        checkpoints=[saved(path, task) for task, path in enumerate(series)],
        initial=saved(initial, -1) if initial else None,
        outputs=outputs,
        head=model.head,
        axes=model.axes,
        classifier=named(model.classifier),
        class_names=class_names,
        replay=replay,
        preprocessing=f"{preprocessing.describe()} {selection}".strip(),
        **options,
    )


def _outputs_by_name(
    checkpoint: Path, tasks: list[Task], class_names: dict[int, str], scenario: str
) -> list[int] | None:
    """Each class's output, if the model names its outputs as the data names the classes."""
    outputs = [plain_name(name) for name in output_names(checkpoint)]
    learned = tasks[:1] if scenario == "domain" else tasks
    wanted = [plain_name(class_names[label]) for task in learned for label in task.classes or ()]
    if all(outputs.count(name) == 1 for name in wanted):
        return [outputs.index(name) for name in wanted]
    return None


def _replay(table: ReplayTable, folder: Path) -> list[Any]:
    indices = table.indices
    try:
        if isinstance(indices, list):
            return _ROWS.validate_python(indices)
        file = folder / Path(indices).expanduser()
        return _ROWS.validate_json(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"The replay file {file} cannot be read ({error.strerror}).") from error
    except (ValidationError, UnicodeDecodeError) as error:
        raise InputError(
            f"[replay] `indices` ({indices!s:.80}) must hold a JSON list of rows of the training "
            "split, counted from 0, or one such list for each task."
        ) from error


def _fractions(accuracies: list[Any]) -> list[Any]:
    """Accuracies from 0 to 1. If any is above 1 or has a % sign, all are percentages."""
    given = [x for row in accuracies for x in (row if isinstance(row, list) else [row])]
    try:
        numbers = {x: float(str(x).removesuffix("%")) for x in given}
    except ValueError as error:
        raise InputError(f"`expected_accuracy` must hold numbers ({error}).") from error
    if wrong := [x for x in numbers.values() if x < 0 or x > 100]:
        raise InputError(f"`expected_accuracy` has {wrong[0]:g}. Give fractions or percentages.")
    unit = 100 if any(number > 1 or "%" in str(x) for x, number in numbers.items()) else 1
    return [
        [numbers[x] / unit for x in row] if isinstance(row, list) else numbers[row] / unit
        for row in accuracies
    ]
