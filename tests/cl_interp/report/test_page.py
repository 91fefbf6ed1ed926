"""The report as a reader meets it, in headless Chromium; and the files that it and `export`
write."""

import csv
import io
import re
import shutil
import xml.etree.ElementTree as ET
from dataclasses import replace
from functools import partial

import pandas as pd
import plotly.graph_objects as go
import pytest
from typer.testing import CliRunner

import cl_interp
from cl_interp import InputError
from cl_interp.cli import app
from cl_interp.exporting.drawing import CannotDrawError, draw_figure
from cl_interp.report.figures import stacked_causes
from tests.cl_interp import pictures

NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "=1+1",
    "{{ 7 }} $x^2$ \\input{a} 5%",
    "é" + " with a very long name" * 6,
    "</script>&amp;",
]
WIDE, NARROW = {"width": 1280, "height": 720}, {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    study = replace(
        pictures.trained(),
        class_names=NAMES,
        analyses=["collapse", "probes"],
        sites=["blocks.0", "features"],
        dictionary={"fits": 1, "latents": 16},
        data_name="<i>my data</i>",
    )
    return cl_interp.run(study, tmp_path_factory.mktemp("report"))


@pytest.fixture
def visit(visit, result):
    return partial(visit, file=result.folder / "report.html")


def arrives(page, heading):
    page.locator("main h1", has_text=re.compile(heading)).wait_for()


def go_to(page, address):
    page.evaluate(
        "to => new Promise(done => { addEventListener('hashchange', done, {once: true});"
        "location.hash = to })",
        address,
    )


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path().read_text("utf-8-sig")


def test_the_overview_fits_one_screen_and_names_the_run(visit, result):
    page = visit()
    assert page.title() == "VisionTransformer on <i>my data</i>, 3 tasks"
    assert page.evaluate("document.documentElement.scrollHeight") <= WIDE["height"]
    lost = result.main_tables.accounts.query("site == 'features'").lost.mean()
    assert f"The {100 * lost:.0f} points lost" in page.locator("main").inner_text()
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 6
    page.locator("dfn", has_text="competition").hover()
    assert "newer ones win" in page.get_by_role("tooltip").inner_text()


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_every_kind_of_link_leads_to_a_view_that_draws_and_fits(visit, size):
    page, seen, waiting = visit("#/about", viewport=size), set(), ["#/overview"]
    while waiting:
        address = waiting.pop()
        kind = (
            address
            if address.startswith("#/analyses")
            else re.sub(r"/\d+|=\d+|q=[^&]*", "", address)
        )
        if kind in seen:
            continue
        seen.add(kind)
        go_to(page, address)
        text = page.locator("main").inner_text()
        assert not re.search(r"Not in this report|NaN|null|\[object|undefined\w|\bfalse\b", text), (
            address
        )
        if plots := page.locator(".plot:visible").all():
            plots[0].scroll_into_view_if_needed()
            plots[0].locator("svg .trace, svg .hm").first.wait_for(state="attached")
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], address
        waiting += page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    views = {re.split("[/?]", kind)[1] for kind in seen}
    assert views == {
        *("overview", "tasks", "task", "classes", "class", "features", "feature", "images"),
        *("image", "timeline", "accuracy", "depth", "analyses", "about"),
    }


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize("by", ["mouse", "keyboard"])
def test_from_a_concept_to_an_image_its_class_and_its_task_and_back(visit, by, size):
    page = visit(viewport=size)

    def follow(start, heading):
        if by == "mouse":
            page.locator(f"main a[href^='{start}']").first.click()
        else:
            for _ in range(80):
                page.keyboard.press("Tab")
                if page.evaluate(f"document.activeElement.matches(`main a[href^='{start}']`)"):
                    break
            page.keyboard.press("Enter")
        arrives(page, heading)

    follow("#/feature/", r"^Feature \d+: ")
    follow("#/image/", r"^Image \d+: ")
    assert page.locator("main a[href^='#/feature/']").count()
    follow("#/class/", "^Class: ")
    follow("#/task/", r"^Task \d")
    page.go_back()
    page.reload()
    arrives(page, "^Class: ")


def test_features_are_searched_filtered_and_sorted_at_an_address(visit, result):
    page, known = visit("#/features"), result.catalogue.features.query("site == 'features'")

    def listed():
        return [int(x.split()[0][1:]) for x in page.locator("td:first-child").all_inner_texts()]

    page.get_by_role("button", name="stability").press("Enter")
    assert known.set_index("feature").stability[listed()].round(3).is_monotonic_decreasing
    page.get_by_label("Course").first.select_option(course := known.course.iloc[-1])
    assert set(listed()) == set(known[known.course == course].feature)
    order = listed()
    page.reload()
    assert listed() == order
    page.get_by_label("Search").fill(f"#{order[-1]}")
    assert listed() == order[-1:]
    page.get_by_label("Search").fill("no such class")
    assert listed() == []


def test_a_row_of_the_timeline_leads_to_its_feature_and_its_heat_maps(visit, result):
    page = visit("#/timeline")
    box = page.locator(".plot .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 30, box["y"] + 4)
    name = page.get_by_role("tooltip").inner_text()
    page.mouse.click(box["x"] + 30, box["y"] + 4)
    arrives(page, "^Feature")
    assert page.locator("h1").inner_text().lower() == name.lower() and "blocks.0" in page.url
    assert page.locator("main canvas").count() >= 2


def test_a_swipe_over_a_chart_scrolls(visit):
    page = visit("#/task/0", viewport=NARROW, has_touch=True, is_mobile=True)
    box, ranges = (
        page.locator(".plot .nsewdrag").first.bounding_box(),
        "document.querySelector('.plot').layout.yaxis.range",
    )
    before, touch = page.evaluate(ranges), page.context.new_cdp_session(page)
    start = min(box["y"] + box["height"] - 5, NARROW["height"] - 20)
    for kind, step in [
        ("touchStart", 0),
        *(("touchMove", n) for n in range(1, 8)),
        ("touchEnd", None),
    ]:
        points = [] if step is None else [{"x": 200, "y": start - 15 * step}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function("scrollY > 40")
    assert page.evaluate(ranges) == before


def test_an_address_that_names_nothing_says_so(visit):
    page = visit("#/about")
    for address in (
        "#/feature/features/999",
        "#/task/x",
        "#/constructor",
        "#/class/%E0",
        "#/image/9/9",
    ):
        go_to(page, address)
        arrives(page, "Not in this report")


@pytest.fixture(scope="module")
def exported(result, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    assert CliRunner().invoke(app, ["export", str(result.folder), "--out", str(out)]).exit_code == 0
    return out


def test_the_page_saves_what_export_writes(visit, result, exported):
    page = visit("#/about")
    table = page.locator("figure[data-name=checkpoints]")
    assert saved(page, table.get_by_role("button", name="LaTeX")) == (
        exported / "checkpoints.tex"
    ).read_text("utf-8")
    ours = saved(page, table.get_by_role("button", name="CSV"))
    assert ours == (exported / "checkpoints.csv").read_text("utf-8")

    go_to(page, "#/accuracy")
    figure = page.locator("figure[data-name=accuracy]")
    assert (
        ET.fromstring(saved(page, figure.get_by_role("button", name="SVG"))).get("width") == "312"
    )
    cells = pd.read_csv(io.StringIO(saved(page, figure.get_by_role("button", name="CSV"))))
    last = cells[cells["after learning task"] == 2].value / 100
    assert last.tolist() == pytest.approx(result.summary["accuracy"][2])

    go_to(page, "#/class/0/0")
    assert (
        "accuracy (%)"
        in ET.tostring(ET.fromstring(saved(page, page.get_by_role("button", name="SVG")))).decode()
    )
    page.get_by_role("button", name="PDF").click()
    assert "312px 180px" in page.frame_locator("#printed").locator("style").text_content()


def test_exported_figures_are_a_column_wide_and_text_stays_text(exported):
    for name in (
        "causes",
        "features-strength",
        "task-0-features-2-account",
        "task-0-features-2-features",
    ):
        assert ET.parse(exported / f"{name}.svg").getroot().get("width") == "234pt"
        assert b"/MediaBox [ 0 0 234 " in (exported / f"{name}.pdf").read_bytes()
    assert "Not drawn" not in (exported / "captions.txt").read_text("utf-8")
    with (exported / "classes.csv").open(encoding="utf-8") as file:
        assert [row["class"] for row in csv.DictReader(file)] == [*NAMES[:2], "'=1+1", *NAMES[3:]]
    escaped = r"\{\{ 7 \}\} \$x\textasciicircum{}2\$ \textbackslash{}input\{a\} 5\%"
    assert escaped in (exported / "classes.tex").read_text("utf-8")


def test_a_redrawn_figure_has_the_same_bars_and_words():
    causes = pd.DataFrame(
        {"lost": [0.2, 0.1], "a": [0.3, 0.04], "_b": [-0.1, 0.06]}, ["$x$", "<b>&"]
    )
    figure = draw_figure(stacked_causes(causes, "run", ["a", "_b"]), 3.25)
    bars = [(bar.get_y(), bar.get_height()) for bar in figure.axes[0].patches]
    assert sum(bars, ()) == pytest.approx([0, 30, 0, 4, 0, -10, 4, 6])
    assert [text.get_text() for text in figure.axes[0].get_xticklabels()] == ["$x$", "<b>&"]
    assert "_b" in [text.get_text() for text in figure.legends[0].get_texts()]
    with pytest.raises(CannotDrawError, match="pie"):
        draw_figure(go.Figure(go.Pie(values=[1, 2])), 3.25)


def test_a_comparison_is_exported_and_nothing_of_the_users_is_overwritten(result, tmp_path):
    runs = [tmp_path / name for name in ("plain", "=replay")]
    for run in runs:
        run.mkdir()
        shutil.copy(result.folder / "summary.json", run)
    cl_interp.compare(runs, tmp_path / "both")
    names = {path.name for path in cl_interp.export(tmp_path / "both")}
    assert names == {"methods.svg", "methods.pdf", "runs.csv", "runs.tex", "captions.txt"}
    assert pd.read_csv(tmp_path / "both/export/runs.csv").run.tolist() == ["plain", "'=replay"]
    (tmp_path / "runs.tex").write_text("mine")
    with pytest.raises(InputError, match=r"runs\.tex was not written by"):
        cl_interp.export(tmp_path / "both", tmp_path)


def test_a_notebook_shows_the_same_views(visit, result, tmp_path):
    assert result.figures["Accuracy"][0].data[0].z[2][0] == pytest.approx(
        100 * result.summary["accuracy"][2][0]
    )
    feature = int(result.catalogue.features.feature.iloc[-1])
    for address, view in {
        f"#/feature/features/{feature}": result.feature(feature),
        "#/image/1/7": result.image(1, 7),
    }.items():
        (file := tmp_path / "notebook.html").write_text(
            f'<meta charset="utf-8">{view._repr_html_()}', "utf-8"
        )
        ours = visit(file=file).frame_locator("iframe").locator("main")
        theirs = visit(address).evaluate(
            "[...document.querySelectorAll('main h1, main table')].map(x => x.textContent)"
        )
        assert ours.locator("h1, table").all_text_contents() == theirs and len(view.html) < 300_000
    file.write_text(f'<meta charset="utf-8">{result._repr_html_()}', "utf-8")
    frame = visit(file=file).frame_locator("iframe")
    frame.get_by_role("link", name="Classes", exact=True).click()
    arrives(frame, "^Classes")
    with pytest.raises(InputError, match="no feature 999"):
        result.feature(999)
