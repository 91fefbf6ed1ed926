"""Every analysis gives a page on every kind of study, and no sentence of it holds a NaN."""

import re
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch

import cl_interp
from cl_interp.analyses import collapse, ftle, images, ntk, probes
from cl_interp.report.page import Figure, Section
from tests.cl_interp.analyses.studies import Cosine, Curved, drifting, first_rows, tasks_of


def dead():
    study = drifting(replay=first_rows(4))
    study.checkpoints[-1][0].weight.data.zero_()
    return study


STUDIES = {
    "task": lambda: drifting("task", replay=first_rows(4), pairs="next"),
    "domain": lambda: drifting("domain", replay=first_rows(4)),
    "one task": lambda: drifting(classes=[(0, 1, 2)], replay=[]),
    "uneven tasks": lambda: drifting(classes=[(0,), (1, 2, 3), (4,)], replay=[0, 60]),
    "one image a class": lambda: drifting(tasks=tasks_of([(0, 1), (2, 3), (4, 5)], 1), replay=[0]),
    "empty buffer": lambda: drifting(replay=[]),
    "full buffer": lambda: drifting(replay=first_rows(120)),
    "cosine head": lambda: drifting(head=Cosine, replay=first_rows(2)),
    "no stored head": lambda: drifting(head=Curved),
    "dead network": dead,
}


def analyse(context, kernels=("head", "network")):
    small = ftle.analysis(images=6), ntk.analysis(images=3, modes=1, kernels=kernels)
    found = {}
    for analysis in (collapse.ANALYSIS, probes.ANALYSIS, *small, images.ANALYSIS):
        findings = analysis.compute(replace(context, findings=found))
        found[analysis.name] = cl_interp.Findings.from_shard(findings.to_shard())
        yield analysis, found[analysis.name]


def sentences(block):
    if isinstance(block, Section):
        return [block.finding, *(text for inner in block.blocks for text in sentences(inner))]
    if isinstance(block, Figure):
        assert block.figure.data, block.caption
    return [getattr(block, "caption", block)]


@pytest.mark.parametrize("kind", STUDIES)
def test_a_page_comes_out(kind, tmp_path):
    kernels = ["head"] if "buffer" in kind or kind == "task" else ["head", "network"]
    for analysis, findings in analyse(cl_interp.record(STUDIES[kind](), tmp_path), kernels):
        for text in sentences(analysis.draw(findings)):
            assert not re.search(r"\b(nan|inf|<NA>)\b", text), text


@pytest.mark.parametrize("factor", [2.0**-10, 2.0**6])
def test_no_verdict_depends_on_the_units_of_the_last_checkpoint(factor, tmp_path):
    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, h):
            return self.factor * h

    def findings(factors, folder):
        study = drifting()
        for model, own in zip(study.checkpoints, factors, strict=True):
            model.insert(2, Scale(own))
            model[3].weight.data /= own
        context = cl_interp.record(study, tmp_path / folder)
        return {x.name: (x.draw(found).finding, found) for x, found in analyse(context, ["head"])}

    plain, scaled = findings([1, 1, 1], "plain"), findings([1, 1, factor], "scaled")
    for name in ("collapse", "probes", "ftle", "images"):
        assert plain[name][0] == scaled[name][0]
    same = [
        ("collapse", "measures"),
        ("probes", "accuracy"),
        ("probes", "sizes"),
        ("ntk", "forecasts"),
    ]
    for name, table in same:
        pd.testing.assert_frame_equal(
            *(x[name][1].tables[table] for x in (plain, scaled)), atol=1e-3
        )


def test_the_mathematics_and_the_trainer_import_no_charts():
    code = (
        "import sys, cl_interp.training\n"
        "from cl_interp.analyses import collapse, ftle, ntk, probes\n"
        "print({'plotly', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.gpu
def test_a_gpu_finds_what_a_cpu_does(tmp_path, monkeypatch):
    def tables(folder):
        context = cl_interp.record(STUDIES["domain"](), tmp_path / folder)
        assert context.device.type == folder
        return {analysis.name: findings.tables for analysis, findings in analyse(context)}

    on_gpu = tables("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = tables("cpu")
    compared = [("collapse", "measures"), ("collapse", "classes"), ("probes", "accuracy")]
    for name, table in [*compared, ("probes", "repair"), ("ftle", "images"), ("ntk", "images")]:
        pd.testing.assert_frame_equal(
            on_gpu[name][table], on_cpu[name][table], atol=0.05, rtol=0.05
        )
