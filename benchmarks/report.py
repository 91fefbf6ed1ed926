"""The size and speed of a large report: 20 tasks, 2,000 features and 10,000 test images.

python -m benchmarks.report --out out/report-benchmark
"""

import shutil
import time
from pathlib import Path
from typing import Any

import torch
import typer
from playwright.sync_api import sync_playwright
from torch import nn
from torch.nn.functional import interpolate
from torch.utils.data import TensorDataset

import cl_interp
from crosscoders import Crosscoder

TASKS, CLASSES, FEATURES, WIDTH, SIDE = 20, 5, 2000, 64, 64
VIEWS = (
    *("tasks", "task/0", "classes", "class/0/1", "features", "feature/features/7", "images"),
    *("timeline", "accuracy", "analyses", "about"),
)
_OPEN = """async (address) => {
  const start = performance.now();
  const frame = () => new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)));
  await new Promise((resume) => {
    addEventListener("hashchange", resume, { once: true });
    location.hash = address;
  });
  await frame();
  const shown = performance.now() - start;
  const inSight = [...document.querySelectorAll("main .plot")]
    .filter((x) => x.checkVisibility() && x.getBoundingClientRect().top < innerHeight);
  while (inSight.some((plot) => !plot.querySelector("svg"))) await frame();
  return [shown, performance.now() - start];
}"""


def study() -> cl_interp.Study:
    """Grainy images, which compress badly, and a network that drifts from task to task."""
    torch.manual_seed(0)
    patterns = torch.randn(TASKS * CLASSES, 3, 4, 4)

    def images(task: int) -> TensorDataset:
        labels = torch.arange(task * CLASSES, (task + 1) * CLASSES).repeat(100)
        coarse = patterns[labels] + 0.7 * torch.randn(len(labels), 3, 4, 4)
        grain = 0.3 * torch.randn(len(labels), 3, SIDE, SIDE)
        return TensorDataset(interpolate(coarse, SIDE, mode="bilinear") + grain, labels)

    def network(task: int) -> nn.Module:
        body, head = nn.Linear(48, WIDTH), nn.Linear(WIDTH, TASKS * CLASSES)
        body.weight.data = torch.eye(WIDTH, 48) + 0.03 * task**0.5 * torch.randn(WIDTH, 48)
        head.weight.data = patterns.flatten(1) @ torch.eye(48, WIDTH)
        head.bias.data = torch.arange(TASKS).repeat_interleave(CLASSES).float()
        return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), body, head)

    return cl_interp.Study(
        scenario="class",
        tasks=[cl_interp.Task(images(task), images(task)) for task in range(TASKS)],
        checkpoints=[network(task) for task in range(TASKS)],
        dictionary={"method": random_features},
    )


def random_features(batches: Any, config: Any) -> Crosscoder:
    """Each fires on about one image in twenty."""
    rows = torch.cat(list(batches))
    encoder = torch.randn(FEATURES, 1, WIDTH).expand(-1, TASKS, -1).contiguous()
    bias = -(rows[::10].flatten(1) @ encoder.flatten(1).T).quantile(0.95, 0)
    return Crosscoder(encoder, bias, encoder, rows.mean(0))


def main(out: Path = Path("out/report-benchmark")) -> None:
    """Each view is opened for the first time, in a page that was just loaded."""
    result = cl_interp.run(study(), out)
    report, image = result.folder / "report.html", result.catalogue.images.iloc[0]
    print(f"{len(result.catalogue.features)} features, {len(result.catalogue.images)} images kept")
    print(f"{report.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view in (*VIEWS, f"image/{image.task}/{image.row}"):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_function("document.querySelector('.concept img')?.complete")
            loaded = time.perf_counter() - start
            page.wait_for_timeout(1000)  # as a reader would
            shown, drawn = page.evaluate(_OPEN, f"#/{view}")
            print(f"overview {loaded:.2f} s; {view} {shown:.0f} ms, with its charts {drawn:.0f} ms")
            page.close()


if __name__ == "__main__":
    typer.run(main)
