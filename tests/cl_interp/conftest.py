import os
import shutil
import socket

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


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


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a page from file://. Any error, dialog or request fails the test."""
    trouble, contexts = [], []

    def opened(address="", *, file, **options):
        contexts.append(
            browser.new_context(**{"viewport": {"width": 1280, "height": 720}} | options)
        )
        page, own = contexts[-1].new_page(), (file.as_uri(), "data:", "blob:")
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda x: x.url.startswith(own) or trouble.append(x.url))
        page.goto(file.as_uri() + address)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert trouble == []
