import json
import subprocess
import sys
from dataclasses import replace

import pytest
from torch.utils.data import TensorDataset

from case_studies import sweep
from cl_interp import InputError
from tests.case_studies import counting
from tests.case_studies.counting import RAN, Count, study


@pytest.fixture(autouse=True)
def _nothing_ran():
    RAN.clear()


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_only_new_or_changed_jobs_run(tmp_path):
    study(Count(name="a"), Count(name="b")).run(tmp_path, seeds=2)
    RAN.clear()
    study(Count(name="a"), Count(name="b", value=2)).run(tmp_path, seeds=3)
    assert RAN == [("b", 0), ("b", 1), ("a", 2), ("b", 2)]
    claims = summary(tmp_path)["claims"]
    assert [(x["mean"], x["seeds"], x["verdict"]) for x in claims] == [
        (11, 3, "holds"),
        (6, 3, "holds"),
    ]


def test_other_data_outdates_a_job_and_a_report_needs_none(tmp_path, monkeypatch):
    counted, images = study(Count(name="a")), sweep.load(Count.data)
    counted.run(tmp_path)
    other = replace(images, test=TensorDataset(*images.test[1:]))
    monkeypatch.setattr(sweep, "load", lambda data: other)
    first = counted.run(tmp_path)
    assert len(RAN) == 2
    monkeypatch.delattr(sweep, "load")
    (tmp_path / "report.html").unlink()
    assert (
        counted.report(tmp_path).html == first.html == (tmp_path / "report.html").read_text("utf-8")
    )


def test_a_failing_job_is_reported_and_stops_no_other(tmp_path, capsys):
    outcome = study(Count(name="<b>bad</b>", value=0), Count(name="good")).run(tmp_path, "cpu")
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert outcome.claims.verdict.tolist() == ["inconclusive", "holds"]
    assert summary(tmp_path)["missing"] == [["<b>bad</b>", seed] for seed in range(5)]
    assert "5 jobs have not finished" in outcome.html and "<b>bad" not in outcome.html


def test_mistakes_are_refused_before_any_job(tmp_path):
    with pytest.raises(InputError, match="same name"):
        study(Count(name="a"), Count(name="a", value=2)).run(tmp_path)
    with pytest.raises(InputError, match="'cpu'"):
        study(Count(name="a")).run(tmp_path, "gpu")
    with pytest.raises(InputError, match="does not exist"):
        study(Count(name="a")).run(tmp_path, data=str(tmp_path / "absent"))
    with pytest.raises(InputError, match="No job"):
        study(Count(name="a")).report(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not written by"):
        study(Count(name="a")).run(tmp_path)
    assert not RAN and (tmp_path / "report.html").read_text() == "mine"


def test_torchrun_processes_share_the_jobs_and_each_runs_once(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([*torchrun, "--nproc-per-node=2", counting.__file__, tmp_path], check=True)
    ranks = (tmp_path / "log").read_text()
    assert (len(ranks), set(ranks)) == (6, {"0", "1"})
    assert [x["verdict"] for x in summary(tmp_path)["claims"]] == ["holds", "holds"]
