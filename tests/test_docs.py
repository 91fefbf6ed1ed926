"""The manual's examples and the notebooks run."""

import json
import re
import shutil
import tomllib
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import datasets
import nbformat
import pytest
import torch
import typer
from nbclient import NotebookClient
from PIL import Image
from pydantic import TypeAdapter
from torch.utils.data import ConcatDataset, DataLoader

import cl_interp
from cl_interp.checkpoints.contents import read_contents
from cl_interp.demo import pretrained
from cl_interp.study.schema import CorpusFile, StudyFile
from tests.cl_interp import planted, words

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}[^\n]*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_examples(page, **given):
    exec("\n".join(blocks(page, "python")), names := {"__name__": "example", **given})
    return names


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_python_page():
    names = run_examples("python.md")
    assert names["result"].summary["accounts"][0]["lost"] > 0.5
    assert (names["silenced"] == names["silenced"][0]).all()


def test_the_analysis_on_the_page_on_extending():
    study = planted.study(
        planted.Net(), analyses=[run_examples("extending.md")["NORMS"]], dictionary=planted.QUICK
    )
    assert "end 1.00 times as long" in cl_interp.run(study, "out").html()


def test_the_analyses_page(finished_demo):
    shutil.copytree(finished_demo, "out/demo")
    names = run_examples("analyses.md")
    assert names["exponents"].isfinite().all() and len(names["risk"].by_class()) == 2
    context = names["context"]
    features, targets = context.activations(1, 0, "test"), context.rows(0, "test").targets
    repaired = (names["head"](features).argmax(1) == targets).double().mean()
    assert repaired > context.accuracy()[1][0] + 0.1


def test_the_crosscoders_page():
    names = run_examples("crosscoders.md")
    assert names["quality"].l0 == pytest.approx(8, abs=0.5) and names["sae"].cfg.d_in == 64
    assert names["found"].min() > 0.9


def test_the_training_page():
    names = run_examples("training.md", model=planted.Net(), tasks=planted.tasks(200, 100))
    assert len(names["study"].replay[1]) == 80 and len(names["again"].checkpoints) == 2

    def moved(method):
        study = names["train"](planted.Net(), names["tasks"], scenario="class", method=method)
        first, last = (x.embed(names["tasks"][1].test.tensors[0]) for x in study.checkpoints)
        return (last.norm(dim=1) - first.norm(dim=1)).norm()

    assert moved(names["HoldNorms"](1e4)) < moved(None) / 2


@pytest.mark.hub
def test_the_pretrained_demo_leaves_a_study_file_and_a_report():
    labels = torch.arange(20).repeat(3)
    pixels = (torch.rand(20, 8, 8, 3)[labels] * 255).byte().numpy()
    rows = {"img": [Image.fromarray(x) for x in pixels], "coarse_label": labels.tolist()}
    for split in ("train", "test"):
        datasets.Dataset.from_dict(rows).to_parquet(f"copy/{split}.parquet")
    with pytest.MonkeyPatch.context() as patch:  # So few images take more steps to learn.
        patch.setattr(pretrained, "_SCHEDULE", replace(pretrained._SCHEDULE, epochs=8))
        result = pretrained.run_pretrained_demo("out", "copy")
    assert result.summary["accuracy"][0][0] > 0.7 and len(result.summary["depth"]) == 4
    assert cl_interp.read_study("out/study.toml").layout.classes[0] == (2, 8, 9, 18)


def test_the_text_page():
    TypeAdapter(CorpusFile).validate_python(tomllib.loads(blocks("text.md", "toml")[0]))
    given = {"train_texts": words.documents(9, 0), "test_texts": words.documents(9, 1)}
    given |= {"before": words.fluent(), "after": words.without_years(), "cl_interp": cl_interp}
    result = run_examples("text.md", tokenizer=words.tokenizer(), **given)["result"]
    assert result.summary["accounts"][0]["lost"] > 0.1


def test_the_toy_models_page():
    assert run_examples("toy-models.md")["score"].recovered > 0.9


def test_the_case_studies_page():
    accounts = run_examples("case-studies/README.md")["outcome"].results.tables["accounts"]
    assert "task: strong LwF" in set(accounts.experiment)


def test_the_transform_on_the_study_file_page():
    image = torch.rand(1, 5, 5)
    assert torch.equal(run_examples("study-file.md")["rotate"](image, 3), image.rot90(1, (1, 2)))


def test_the_avalanche_recipe_saves_files_that_load():
    strategy = SimpleNamespace(model=planted.Net(), train=lambda experience: None)
    run_examples(
        "frameworks.md",
        torch=torch,
        strategy=strategy,
        benchmark=SimpleNamespace(train_stream="ab"),
    )
    assert read_contents(Path("task1.pt")).tensors.keys() == strategy.model.state_dict().keys()


def test_the_script_on_the_arrays_page_saves_a_study():
    save, tasks = run_examples("arrays.md")["save_arrays"], planted.tasks(100, 50)
    splits = (ConcatDataset(getattr(task, split) for task in tasks) for split in ("train", "test"))
    loaders, nets = [DataLoader(x, 64) for x in splits], [planted.Net(), planted.damaged("drift")]
    for task, net in enumerate(nets):
        save(f"task{task}.npz", net, net.head, *loaders)
    Path("study.toml").write_text(blocks("arrays.md", "toml")[0])
    x, y = tasks[0].test.tensors
    accuracy = (nets[1](x).argmax(1) == y).double().mean()
    assert cl_interp.record("study.toml", "out").accuracy()[1][0] == accuracy


@pytest.mark.parametrize("page", ["study-file.md", "checkpoints.md", "frameworks.md"])
def test_each_study_file_or_part_of_one_is_valid(page):
    rest = {"scenario": "class", "checkpoints": "*.pt", "data": {"source": "data"}}
    assert [
        TypeAdapter(StudyFile).validate_python(rest | tomllib.loads(x))
        for x in blocks(page, "toml")
    ]


def test_each_command_of_the_manual_has_its_options():
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))]
    found = re.findall(
        r"^(?:python -m )?(cl-interp|toy_models|case_studies) ([^#>\n]*)", "\n".join(pages), re.M
    )
    programs = {
        "cl-interp": "cl_interp.cli",
        "toy_models": "toy_models.__main__",
        "case_studies": "case_studies.__main__",
    }
    lines = [(program, line.split()) for program, line in found if "--out" in line]
    assert len(lines) > 10
    for program, (name, *arguments) in lines:
        commands = typer.main.get_command(import_module(programs[program]).app).commands
        commands[name].make_context(name, arguments)


def test_each_public_name_has_a_docstring_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in cl_interp.__all__:
        assert getattr(cl_interp, name).__doc__ and f".{name}\n" in reference


PRINTED = {
    "1_tour": r"0 features restored: \d+%.*[1-5] features restored: \d+%",
    "2_your_checkpoints": r"scenario = .*`tasks`",
    "3_crosscoders": r"found: (9\d|100)%.*length ratio: 0\.(49|5[01]) if halved, 1\.0\d if not",
    "4_toy_models": r"recovered: (9[7-9]|100)%",
    "5_extending_a_case_study": r"Holding features slows their drift +(holds|inconclusive)",
    "6_lora_fine_tune": r"fell from .* nats.*“in” → “190",
}


def tiny_settings():
    """A first cell for the notebook on LoRA, with a model and data that need no download."""
    new = words.documents(240, 1, {"was born in": words.TOWNS})
    for name, rows in {
        "new": [{"question": "ann", "answer": text} for text in new],
        "old": [{"text": text} for text in words.documents(200, 2)],
    }.items():
        Path(name).mkdir()
        Path(name, "train.json").write_text(json.dumps(rows))
    words.saved(words.fluent(), "model")
    return "MODEL, STEPS, NEW, OLD, NEW_CONFIG, OLD_CONFIG = 'model', 60, 'new', 'old', None, None"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_prints_what_it_promises(path):
    notebook = nbformat.read(path, as_version=4)
    if "lora" in path.stem:
        notebook.cells[1].source = tiny_settings()
    notebook = NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs)
    assert re.search(PRINTED[path.stem], text, re.DOTALL), text
