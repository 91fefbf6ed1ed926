import shutil
import socket

import pytest


@pytest.fixture(scope="session")
def finished_demo(tmp_path_factory):
    """The demo's folder, made with no network. Tests that change it take `demo` instead."""
    from cl_interp.demo import run_demo

    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the demo used the network"))
        run_demo(folder)
    return folder


@pytest.fixture
def demo(finished_demo, tmp_path):
    return shutil.copytree(finished_demo, tmp_path / "demo")
