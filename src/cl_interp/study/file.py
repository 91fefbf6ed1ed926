"""From a study file to a `Study`. No model is built."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.checkpoints.contents import Contents, read_contents, read_tensor
from cl_interp.checkpoints.hugging_face import output_names
from cl_interp.checkpoints.method_state import PROTOTYPES, declared_classifier
from cl_interp.checkpoints.saved import PretrainedCheckpoint, SavedCheckpoint
from cl_interp.checkpoints.series import find_checkpoint, find_series
from cl_interp.data.columns import Columns, plain_name
from cl_interp.data.randomness import random_state_kept
from cl_interp.data.source import open_source
from cl_interp.errors import InputError
from cl_interp.plugins import load_object
from cl_interp.study.arrays import array_study
from cl_interp.study.buffers import buffered_rows
from cl_interp.study.inputs import choose_preprocessing
from cl_interp.study.schema import ArraysFile, CommonFile, InitialDataTable, StudyFile, parse
from cl_interp.study.study import NEAREST_MEAN, InitialData, Study, Task
from cl_interp.study.tasks import build_tasks, count_tasks

PRETRAINED = "pretrained"
_PREPARATION = {"mean", "std", "size", "resize", "interpolation", "exif", "channels"}
_ARRAY_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_ROWS: TypeAdapter[Any] = TypeAdapter(list[NonNegativeInt] | list[list[NonNegativeInt]])


def read_study(path: Path | str) -> Study:
    """The study that a TOML file describes. Paths in it are relative to the file."""
    file = Path(path).expanduser()
    try:
        with random_state_kept():
            table, folder = parse(file), file.absolute().parent
            if isinstance(table, ArraysFile):
                return _of_arrays(table, folder)
            return _of_checkpoints(table, folder)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _of_checkpoints(table: StudyFile, folder: Path) -> Study:
    model, options = table.model, _options(table, folder)
    published = table.initial == PRETRAINED and not (folder / PRETRAINED).exists()
    initial = find_checkpoint(table.initial, folder) if table.initial and not published else None
    series = find_series(table.checkpoints, folder, count_tasks(table), initial)
    architecture = Architecture.named(
        folder, series[0], timm=model.timm, hf=model.hf, factory=model.factory, args=model.args
    )
    if table.replay and table.replay.buffer:
        whole = table.data.model_copy(update={"samples_per_task": None})
        uncapped, _, _ = _tasks(replace(table, data=whole), architecture, folder, None)
        options["replay"] = buffered_rows(series, uncapped)
    tasks, class_names, description = _tasks(table, architecture, folder, options["replay"])
    if table.replay and options["replay"] is None:
        description += (
            " The images in the checkpoints' buffers are not all among the training images, so the "
            "analyses of replay are left out."
        )
    if "outputs" not in model.model_fields_set:
        by_name = _outputs_by_name(series[-1], tasks, class_names, table.scenario)
        options["outputs"] = by_name or model.outputs
    if not model.model_fields_set & {"classifier", "prototypes"} and series[-1].is_file():
        contents = Contents()
        with suppress(InputError):  # Loading it will say what is wrong.
            contents = read_contents(series[-1])
        options["classifier"] = declared_classifier(contents, model.bias_correction is not None)
    means = [*PROTOTYPES, *filter(None, [model.prototypes])]

    def saved(path: Path, task: int) -> SavedCheckpoint:
        name = path.relative_to(folder) if path.is_relative_to(folder) else path
        return SavedCheckpoint(
            path,
            name=str(name),
            task=task,
            architecture=architecture,
            prefix=model.prefix,
            ignore=(*model.ignore, *(means if _settles_means(table, options) else ())),
        )

    start: Checkpoint | None = saved(initial, -1) if initial else None
    if published:
        start = PretrainedCheckpoint(architecture, task=-1, name=architecture.name)
    known = table.initial_data
    options["data_name"] = table.data_name or _short_name(table.data.source, folder)
    if architecture.kind != "factory":
        options["model_name"] = table.model_name or _short_name(architecture.name, folder)
    return Study(
        tasks=tasks,
        checkpoints=[saved(path, task) for task, path in enumerate(series)],
        initial=start,
        initial_data=_initial_data(known, table, architecture, folder) if known else None,
        head=model.head,
        axes=model.axes,
        forward_args=model.forward_args,
        prompt_keys=model.prompt_keys,
        class_names=class_names,
        expected_batch_size=table.expected_batch_size,
        preprocessing=description,
        **options,
    )


def _short_name(source: str, folder: Path) -> str:
    """A hub's name as it is, and a path by its last part."""
    path = folder / Path(source).expanduser()
    return path.resolve().name if path.exists() else source


def _settles_means(table: StudyFile, options: dict[str, Any]) -> bool:
    """Whether it is known what saved class means are for, so that the network need not use them."""
    return options["classifier"] == NEAREST_MEAN or "classifier" in table.model.model_fields_set


def _of_arrays(table: ArraysFile, folder: Path) -> Study:
    rule = {"classifier", "prototypes", "bias_correction", "outputs"}
    if others := table.model.model_fields_set - rule:
        raise InputError(f"A study of `arrays` builds no model, so it takes no `{min(others)}`.")
    if table.replay and table.replay.buffer:
        raise InputError("`arrays` hold no buffer. Under [replay], give its rows as `indices`.")
    if table.tasks is None:
        raise InputError("`tasks` is missing. List each task's labels: [[0, 1], [2, 3]].")
    initial = find_checkpoint(table.initial, folder) if table.initial else None
    count = table.tasks if isinstance(table.tasks, int) else len(table.tasks)
    files = find_series(table.arrays, folder, count, initial)
    options = _options(table, folder)
    return array_study(
        files, table.tasks, initial=initial, class_names=table.class_names, **options
    )


def _options(table: CommonFile, folder: Path) -> dict[str, Any]:
    """The fields of `Study` that do not depend on where the activations come from."""

    def named(value: Any) -> Any:
        """The user's own object, if the value is "file.py:name"."""
        return load_object(value, folder) if isinstance(value, str) and ":" in value else value

    model, logged = table.model, table.expected_accuracy
    dictionary = dict(table.dictionary) | {"method": named(table.dictionary.method)}
    if table.dictionary.path:
        dictionary["path"] = folder / Path(table.dictionary.path).expanduser()
    implied = model.prototypes is not None and "classifier" not in model.model_fields_set
    indices = table.replay.indices if table.replay else None
    return table.settings() | {
        "analyses": [named(analysis) for analysis in table.analyses],
        "metric": named(table.metric),
        "dictionary": dictionary,
        "expected_accuracy": None if logged is None else _fractions(logged),
        "replay": None if indices is None else _replay(indices, folder),
        "outputs": model.outputs,
        "classifier": NEAREST_MEAN if implied else named(model.classifier),
        "prototypes": _prototypes(table, folder),
        "bias_correction": model.bias_correction,
    }


def _prototypes(table: CommonFile, folder: Path) -> Any:
    """A file's matrix, each matrix of a glob, or else a name in the checkpoints."""
    given = table.model.prototypes
    if given is None or not given.lower().endswith(_ARRAY_FILES):
        return given
    if "*" not in given:
        return read_tensor(find_checkpoint(given, folder))
    count = len(table.tasks) if isinstance(table.tasks, list) else table.tasks
    return [read_tensor(path) for path in find_series(given, folder, count or 0, None)]


def _tasks(
    table: StudyFile, architecture: Architecture, folder: Path, replay: list[Any] | None
) -> tuple[list[Task], dict[int, str], str]:
    """The tasks, the name of each label, and how the inputs were chosen and prepared."""
    data = table.data
    source = open_source(data.source, folder, data.config, domains=data.domains is not None)
    columns = Columns.find(source, data.image, data.label)
    preprocessing = choose_preprocessing(data, architecture, source, columns, folder)
    tasks, class_names, selection = build_tasks(table, source, columns, preprocessing, replay)
    return tasks, class_names, f"{preprocessing.describe()} {selection}".strip()


def _initial_data(
    own: InitialDataTable, table: StudyFile, architecture: Architecture, folder: Path
) -> InitialData:
    shared = {key: getattr(table.data, key) for key in _PREPARATION - own.model_fields_set}
    one_task = [own.classes] if own.classes else 1
    alone = replace(table, data=own.model_copy(update=shared), tasks=one_task, scenario="class")
    try:
        (task,), names, _ = _tasks(alone, architecture, folder, None)
    except InputError as error:
        raise InputError(f"In [initial_data]: {error}") from error
    return InitialData(
        task.train, task.test, task.classes, names, own.outputs, _short_name(own.source, folder)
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


def _replay(indices: str | list[Any], folder: Path) -> list[Any]:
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
