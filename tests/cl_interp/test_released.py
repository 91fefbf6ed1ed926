"""What release 0.1.0 wrote still opens.

The archive holds a finished run of `STUDY` but for its report, and a crosscoder with its latents on
the first task's test images.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import cl_interp
from crosscoders import Crosscoder
from tests.cl_interp import planted

STUDY = planted.study(planted.damaged("drift"), tasks=planted.tasks(100, 50), latents=16)


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/release-0.1.0.zip", tmp_path)
    return tmp_path / "run"


def test_the_store_and_a_crosscoder_read_as_they_did(old):
    context = cl_interp.Context.open(old)
    assert context.accuracy() == json.loads((old / "summary.json").read_text())["accuracy"]
    assert context.manifest.dictionary_settings.latents == 16
    x = torch.stack([context.activations(s, 0, "test") for s in (0, 1)], 1)
    expected = load_file(old.parent / "latents.safetensors")["latents"]
    torch.testing.assert_close(Crosscoder.from_pretrained(old.parent / "coder").encode(x), expected)


def test_the_results_open_as_they_were_written(old):
    (old / "report.html").write_text("the report")
    result = cl_interp.Result.load(old)
    assert result.summary == json.loads((old / "summary.json").read_text())
    assert len(result.tables) == 7 and "blame_own" in result.features
    pd.testing.assert_frame_equal(
        result.tables["faces"], pd.read_parquet(old / "tables/faces.parquet")
    )
    assert result.html() == "the report" and len(result.context.rows(1, "train")) == 100
    with pytest.raises(cl_interp.InputError, match="cl-interp run FOLDER"):
        result.latents(0)


@pytest.mark.parametrize("source", ["folder", "study"])
def test_an_upgrade_keeps_the_earlier_results_beside_the_new(old, source):
    names = ["summary.json", "features.parquet", "tables/accounts.parquet"]
    earlier = [(old / name).read_bytes() for name in names]
    for _ in range(2):
        summary = cl_interp.run(old if source == "folder" else STUDY, old).summary
    assert summary["format"] == 2 and summary["accounts"][0]["causes"]["drift"] > 0.2
    assert summary["accuracy"] == json.loads(earlier[0])["accuracy"]
    assert [(old / "format-1" / name).read_bytes() for name in names] == earlier
    assert "blame_own" not in pd.read_parquet(old / "features.parquet")


def test_runs_of_either_format_can_be_compared(old):
    twin = shutil.copytree(old, old.with_name("twin"))
    rotation = json.loads((old / "summary.json").read_text())["accounts"][0]["causes"]["rotation"]
    assert cl_interp.compare([old, twin]).table.rotation.tolist() == [rotation] * 2
    cl_interp.run(twin, twin)
    mixed = cl_interp.compare([old, twin], old.with_name("both"))
    assert mixed.table.lost.nunique() == 1 and "cl-interp run FOLDER" in mixed.finding
