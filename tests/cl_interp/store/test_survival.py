"""Kills, a full disk, damaged shards, rival runs, and files that are not ours."""

import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

import cl_interp
from cl_interp import InputError
from cl_interp.cli import exits_cleanly
from cl_interp.store.folder import Folder
from tests.cl_interp import planted


def study():
    return planted.study(
        planted.damaged("drift"), tasks=planted.tasks(300, 100), dictionary=planted.QUICK
    )


def outcome(folder):
    return (folder / "summary.json").read_text(), pd.read_parquet(
        folder / "features.parquet"
    ).to_csv()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    cl_interp.run(study(), folder := tmp_path_factory.mktemp("reference"))
    return outcome(folder)


def failing_write(count, fail):
    """`Path.write_bytes`, but the call with this number writes half and then fails."""
    write, calls = Path.write_bytes, iter(range(10**6))

    def write_bytes(path, data):
        if next(calls) == count:
            write(path, data[: len(data) // 2])
            fail()
        return write(path, data)

    return write_bytes


def killed_run(folder, count):
    Path.write_bytes = failing_write(count, lambda: os.kill(os.getpid(), signal.SIGKILL))
    cl_interp.run(study(), folder)


def test_after_kills_in_the_middle_of_writes_the_result_is_the_same(reference, tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["cl_interp.pipeline"])
    kills = 0
    for count in (2, 9, 11, 5, 4, 3, 3):  # each run gets this much further
        process = processes.Process(target=killed_run, args=(tmp_path, count))
        process.start()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
    assert kills >= 6
    cl_interp.run(study(), tmp_path)
    assert outcome(tmp_path) == reference
    assert not list(tmp_path.rglob("*partial"))


def full():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupted():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fail", "status", "said"), [(full, 2, "disk is full"), (interrupted, 130, "resume")]
)
def test_a_full_disk_or_ctrl_c_leaves_a_folder_that_resumes(
    fail, status, said, reference, tmp_path, capsys
):
    for count in (10, 18):
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(SystemExit) as end,
            exits_cleanly(),
        ):
            patch.setattr(Path, "write_bytes", failing_write(count, fail))
            cl_interp.run(study(), tmp_path)
        assert end.value.code == status and said in capsys.readouterr().err
    cl_interp.run(study(), tmp_path)
    assert outcome(tmp_path) == reference


def test_damaged_shards_are_made_again_and_no_others(reference, tmp_path):
    cl_interp.run(study(), tmp_path)
    paths = sorted((tmp_path / "store/shards").iterdir())
    damages = [
        lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:],
        lambda x: x[: len(x) // 2],
        lambda x: b"",
    ]
    for path, damage in zip(paths[::2], damages * len(paths), strict=False):
        path.write_bytes(damage(path.read_bytes()))
    (tmp_path / "store/manifest.json").write_text("{")
    intact = [path.stat().st_mtime_ns for path in paths[1::2]]
    with pytest.raises(InputError, match="damaged"):
        cl_interp.run(tmp_path, tmp_path)
    cl_interp.run(study(), tmp_path)
    assert outcome(tmp_path) == reference
    assert [path.stat().st_mtime_ns for path in paths[1::2]] == intact


def test_a_second_run_waits_for_the_first(reference, tmp_path, capsys):
    second = threading.Thread(target=cl_interp.run, args=(study(), tmp_path))
    with Folder(tmp_path).locked():
        second.start()
        while "Waiting" not in capsys.readouterr().err:
            second.join(0.05)
            assert second.is_alive()
        assert not (tmp_path / "store").exists()
    second.join()
    assert outcome(tmp_path) == reference


def test_a_file_that_is_not_ours_stops_the_run_and_an_edit_of_ours_is_kept(tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(InputError, match=r"summary\.json was not written by cl-interp"):
        cl_interp.run(study(), tmp_path)
    assert (tmp_path / "summary.json").rename(tmp_path / "notes.txt").read_text() == "mine"
    cl_interp.run(study(), tmp_path)
    (tmp_path / "summary.json").write_text("edited")
    cl_interp.run(study(), tmp_path)
    assert [path.read_text() for path in tmp_path.glob("summary.*.kept")] == ["edited"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_two_processes_share_the_work_and_get_the_same_result(demo, tmp_path):
    command = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--standalone",
    ]
    command += ["-m", "cl_interp", "run", demo / "study.toml", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, *command], check=True, timeout=600)
    ours, theirs = (json.loads((x / "summary.json").read_text()) for x in (tmp_path / "out", demo))
    assert ours["accuracy"] == theirs["accuracy"]
    for account, other in zip(ours["accounts"], theirs["accounts"], strict=True):
        assert account["causes"] == pytest.approx(other["causes"], abs=0.03)
