import os
import shutil
import socket

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests import shape_checks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
shape_checks.install()
# The hub's client overflows on the huge timeouts that some mirrors ask for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


@pytest.fixture(scope="session")
def finished_demo(tmp_path_factory):
    """The demo's folder, made once for all workers, with no network. Tests that change it take
    `demo` instead."""
    from cl_interp.demo import run_demo

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "demo"
    with FileLock(f"{folder}.lock"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the demo used the network"))
        if not (folder / "report.html").exists():
            run_demo(folder)
    return folder


@pytest.fixture
def demo(finished_demo, tmp_path):
    return shutil.copytree(finished_demo, tmp_path / "demo")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
