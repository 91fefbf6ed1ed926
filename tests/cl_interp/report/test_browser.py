"""The report as a reader meets it, in headless Chromium."""

import os
import shutil
from dataclasses import replace

import pytest

import cl_interp
from tests.cl_interp import pictures

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "<b>&amp;",
    "{{ 7 }}",
    "é",
    "</script>",
]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    study = replace(
        pictures.trained(),
        class_names=NAMES,
        analyses=["collapse", "probes"],
        sites=["blocks.0", "features"],
    )
    folder = tmp_path_factory.mktemp("report")
    return cl_interp.run(study, folder), folder


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
def test_the_report_draws_sorts_and_stays_offline(result):
    from playwright.sync_api import sync_playwright

    trouble = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda r: (
                r.url.endswith("report.html") or r.url.startswith("data:") or trouble.append(r.url)
            ),
        )
        page.goto((result[1] / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        page.wait_for_function(
            "[...document.querySelectorAll('.plot')].every(p => p.querySelector('svg .trace, svg "
            ".hm'))",
            timeout=120_000,
        )
        assert page.locator(".plot").count() > 20
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 10 and min(widths) > 0
        assert page.locator(".finding").first.inner_text().startswith("Task ")
        assert NAMES[0] in page.locator("main").inner_text()

        table = page.locator("table", has_text="strength ratio").first
        column = [text.strip() for text in table.locator("th").all_inner_texts()].index("strength")
        for descending in (False, True):
            table.locator("th").nth(column).click()
            values = [
                float(x) for x in table.locator(f"td:nth-child({column + 1})").all_inner_texts()
            ]
            assert len(set(values)) > 3 and values == sorted(values, reverse=descending)

        page.set_viewport_size({"width": 380, "height": 800})
        page.wait_for_function("document.documentElement.scrollWidth <= 380", timeout=120_000)
    assert trouble == []


def test_the_same_figures_display_in_a_notebook(result):
    result = result[0]
    (matrix,) = result.figures["Accuracy"]
    assert matrix.data[0].z[2][0] == pytest.approx(100 * result.summary["accuracy"][2][0])
    assert result._repr_html_().startswith("<iframe srcdoc=")
    assert "<script>alert" not in result.html()
