"""From a study file to a `Study`. No model is built."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from cl_interp.checkpoints.contents import Contents, read_contents, read_tensor
from cl_interp.checkpoints.hugging_face import output_names
from cl_interp.checkpoints.method_state import PROTOTYPES, declared_classifier
from cl_interp.checkpoints.series import find_checkpoint, find_series
from cl_interp.checkpoints.tokenizers import longest_input
from cl_interp.data.columns import outputs_by_name
from cl_interp.data.examples import IMAGE
from cl_interp.data.randomness import random_state_kept
from cl_interp.data.source import short_name
from cl_interp.errors import InputError
from cl_interp.plugins import load_object
from cl_interp.study.arrays import array_study
from cl_interp.study.buffers import buffered_rows
from cl_interp.study.networks import Networks
from cl_interp.study.schema import (
    ArraysFile,
    CommonFile,
    CorpusFile,
    InitialDataTable,
    StudyFile,
    parse,
)
from cl_interp.study.study import NEAREST_MEAN, InitialData, Study, Task
from cl_interp.study.tasks import PREPARATION, count_tasks, read_tasks
from cl_interp.study.text import read_corpus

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
            if isinstance(table, CorpusFile):
                return _of_corpora(table, folder)
            return _of_checkpoints(table, folder)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _of_corpora(table: CorpusFile, folder: Path) -> Study:
    if table.tasks is not None:
        raise InputError("A language model's tasks are its `[[corpus]]` tables. Leave `tasks` out.")
    networks = Networks.of(table, folder, len(table.corpus))
    limit = longest_input(networks.architecture)
    read = [read_corpus(x, folder, networks.tokenizer, table.seed, limit) for x in table.corpus]
    sources = dict.fromkeys(short_name(x.source, folder) for x in table.corpus)
    names: dict[str, Any] = {
        "model_name": networks.name,
        "data_name": table.data_name or ", ".join(sources),
    }
    return Study(
        tasks=[task for task, _ in read],
        checkpoints=networks.checkpoints(),
        initial=networks.initial(),
        preprocessing=" ".join(f"Task {task}: {said}" for task, (_, said) in enumerate(read)),
        **_options(table, folder) | names,
    )


def _of_checkpoints(table: StudyFile, folder: Path) -> Study:
    model, options = table.model, _options(table, folder)
    networks = Networks.of(table, folder, count_tasks(table))
    series = networks.series
    if table.replay and table.replay.buffer:
        whole = table.data.model_copy(update={"samples_per_task": None})
        uncapped, _, _ = _tasks(replace(table, data=whole), networks, None)
        options["replay"] = buffered_rows(series, uncapped)
    tasks, class_names, description = _tasks(table, networks, options["replay"])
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
    ignore = means if _settles_means(table, options) else []
    known = table.initial_data
    options["data_name"] = table.data_name or short_name(table.data.source, folder)
    options["model_name"] = networks.name
    return Study(
        tasks=tasks,
        checkpoints=networks.checkpoints(ignore),
        initial=networks.initial(ignore),
        initial_data=_initial_data(known, table, networks) if known else None,
        head=model.head,
        axes=model.axes,
        forward_args=model.forward_args,
        prompt_keys=model.prompt_keys,
        class_names=class_names,
        expected_batch_size=table.expected_batch_size,
        preprocessing=description,
        **options,
    )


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
    table: StudyFile, networks: Networks, replay: list[Any] | None
) -> tuple[list[Task], dict[int, str], str]:
    tokenizer = None if networks.architecture.reads == IMAGE else networks.tokenizer
    return read_tasks(table, networks.architecture, networks.folder, replay, tokenizer)


def _initial_data(own: InitialDataTable, table: StudyFile, networks: Networks) -> InitialData:
    inherited = (PREPARATION & table.data.model_fields_set) - own.model_fields_set
    shared = {key: getattr(table.data, key) for key in inherited}
    one_task = [own.classes] if own.classes else 1
    alone = replace(table, data=own.model_copy(update=shared), tasks=one_task, scenario="class")
    try:
        (task,), names, _ = _tasks(alone, networks, None)
    except InputError as error:
        raise InputError(f"In [initial_data]: {error}") from error
    return InitialData(
        task.train,
        task.test,
        task.classes,
        names,
        own.outputs,
        short_name(own.source, networks.folder),
    )


def _outputs_by_name(
    checkpoint: Path, tasks: list[Task], class_names: dict[int, str], scenario: str
) -> list[int] | None:
    """Each class's output, if the model names its outputs as the data names the classes."""
    learned = tasks[:1] if scenario == "domain" else tasks
    wanted = [class_names[label] for task in learned for label in task.classes or ()]
    return outputs_by_name(output_names(checkpoint), wanted)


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
