"""Any two models on one data set, with no study file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.checkpoints.saved import PretrainedCheckpoint, SavedCheckpoint
from cl_interp.checkpoints.tokenizers import longest_input, shared_tokenizer
from cl_interp.data.columns import outputs_by_name
from cl_interp.data.examples import IMAGE, TEXT, TOKEN
from cl_interp.data.source import short_name
from cl_interp.errors import InputError
from cl_interp.pipeline import run
from cl_interp.pipeline.initial import InitialHead
from cl_interp.result import Result
from cl_interp.study.schema import CorpusTable, DataTable, StudyFile
from cl_interp.study.settings import StudySettings
from cl_interp.study.study import Study, Task
from cl_interp.study.tasks import read_tasks
from cl_interp.study.text import read_corpus
from cl_interp.study.values import explain

_KINDS = {IMAGE: "an image classifier", TEXT: "a text classifier", TOKEN: "a language model"}


def diff(
    before: str | Path,
    after: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    tokenizer: str | Path | None = None,
    **keys: Any,
) -> Result:
    """Report what the model `after` lost of what `before` could do on `data`.

    The models are hub names, folders or PEFT adapters: of image classifiers, text classifiers or
    causal language models. `keys` are those of a study file: of its top level, such as `sites` and
    `dictionary`; and of `[data]` or, for language models, `[[corpus]]`.
    """
    names = StudySettings.__dataclass_fields__.keys() - {"scenario", "pairs"}
    settings = {key: keys.pop(key) for key in names & keys.keys()}
    here, seed = Path.cwd(), settings.get("seed", 0)
    models = [hugging_face.located(str(model)) for model in (before, after)]
    architectures = _architectures(models)
    labels = _labels([str(before), str(after)])
    checkpoints = [
        _checkpoint(model, architecture, task, name)
        for task, (model, architecture, name) in enumerate(
            zip(models, architectures, labels, strict=True)
        )
    ]
    first, keys = architectures[0], keys | {"source": str(data)}
    shared = (
        None if first.reads == IMAGE else shared_tokenizer(models, str(tokenizer or "") or None)
    )
    own: dict[str, Any] = {}
    if first.reads == TOKEN:
        task, said = read_corpus(
            _table(CorpusTable, keys), here, shared, seed, longest_input(first)
        )
    else:
        one_task = {"scenario": "class", "tasks": 1, "seed": seed, "checkpoints": []}
        table = TypeAdapter(StudyFile).validate_python(one_task | {"data": _table(DataTable, keys)})
        (task,), own["class_names"], said = read_tasks(table, first, here, None, shared)
        heads, how = _heads(checkpoints, task, own["class_names"])
        own, said = own | heads, f"{how} {said}"
    defaults: dict[str, Any] = {
        "check": False,
        "analyses": [],
        "model_name": labels[1],
        "data_name": short_name(str(data), here),
    }
    study = Study(
        scenario="domain",
        tasks=[task, task],
        checkpoints=checkpoints,
        prompt_keys=[],
        preprocessing=said,
        **own | defaults | settings,
    )
    return run(study, out)


def _table(kind: Any, keys: dict[str, Any]) -> Any:
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        raise InputError(explain(error.errors()[0], {"": kind})) from error


def _labels(given: Sequence[str]) -> list[str]:
    short = [short_name(name, Path.cwd()) for name in given]
    return short if len(set(short)) == len(set(given)) else list(given)


def _architectures(models: Sequence[str]) -> list[Architecture]:
    """Each model's own. A file of weights has that of the first."""
    found: list[Architecture] = []
    for model in models:
        path = Path(model)
        if not path.exists() or hugging_face.model_of(path):
            hub = None if path.exists() else model
            found.append(
                Architecture.named(Path.cwd(), path, timm=None, hf=hub, factory=None, args={})
            )
        elif not found:
            raise InputError(
                f"{model} has no config.json or adapter_config.json, so nothing says how to build "
                "the network. Give a hub name or a `save_pretrained` folder, or write a study file."
            )
        else:
            found.append(found[0])
    declared = [x.declared_kind(Path(model)) for model, x in zip(models, found, strict=True)]
    kinds = list(dict.fromkeys(filter(None, declared)))
    if not kinds:
        raise InputError(
            f"Neither model is {', '.join(_KINDS.values())}. Their configurations name no "
            "class such as ...ForCausalLM or ...ForSequenceClassification."
        )
    if len(kinds) > 1 and IMAGE in kinds:
        raise InputError(
            f"The first model is {_KINDS[kinds[0]]}, and the second {_KINDS[kinds[1]]}."
        )
    return [replace(architecture, reads=kinds[0]) for architecture in found]


def _checkpoint(model: str, architecture: Architecture, task: int, name: str) -> Checkpoint:
    path = Path(model)
    headless = hugging_face.is_whole_model(path) and not hugging_face.has_head(
        model, architecture.reads
    )
    if not path.exists() or headless:
        return PretrainedCheckpoint(architecture, task=task, name=name)
    return SavedCheckpoint(path.absolute(), task=task, name=name, architecture=architecture)


def _heads(
    checkpoints: Sequence[Checkpoint], task: Task, names: dict[int, str]
) -> tuple[dict[str, Any], str]:
    """The fields of `Study` that say which head reads each model, and a sentence on that."""
    first, second = map(_output_names, checkpoints)
    labels = list(task.classes or ())
    outputs = outputs_by_name(first, [names[label] for label in labels])
    if outputs is None and len(first) == max(labels) + 1:
        outputs = labels
    if outputs is None:
        said = (
            "The first model has no outputs for these classes, so a probe on its features reads "
            "both."
        )
        return {"classifier": InitialHead(own=False)}, said
    if first != second:
        said = "The second model has other outputs, so the first one's head reads both."
        return {"outputs": outputs, "classifier": InitialHead(own=True)}, said
    return {"outputs": outputs}, "Each predicts with its own head."


def _output_names(checkpoint: Any) -> list[str]:
    """None, for a model that was published with no head."""
    source = checkpoint.source
    published = isinstance(source, Architecture) and source.kind == "hf"
    if published and not hugging_face.has_head(source.name, source.reads):
        return []
    model: Any = checkpoint.load(lambda _: 0.0).model
    if hasattr(model, "config"):
        return [str(name) for _, name in sorted(model.config.id2label.items())]
    head: nn.Module = model.get_classifier()
    return [str(output) for output in range(len(getattr(head, "weight", ())))]
