import json
from dataclasses import replace
from importlib import import_module

import pandas as pd
import pytest
import timm
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from case_studies.__main__ import COMMANDS, app
from case_studies.data import Images, load
from case_studies.low_rank.experiments import Forecast
from case_studies.plasticity.experiments import LongStream
from case_studies.sweep import collect
from cl_interp.training import Method, train_stream


def experiments(name, scale):
    return import_module(f"case_studies.{name}").STUDY.experiments(scale)


PLANTED = {
    "causes": [
        ("replay halves misalignment (task", "task: none", "accounts", "misalignment"),
        ("replay halves competition (class", "class: none", "accounts", "competition"),
    ],
    "face_to_forgetting": [
        ("More is misaligned than degraded", "ViT", "accounts", "misalignment"),
        ("A ViT's features mostly fade", "ViT", "fates", "faded"),
    ],
    "heads_collapse": [
        ("The head forgets more than the features: class", "class, 5%", "forgetting", "shallow"),
        ("Pretraining lessens deep forgetting", "class, 5%", "forgetting", "deep"),
        ("Head repair helps", "class, 5%", "repair", "repaired"),
    ],
    "low_rank": [
        ("The spectral regulariser beats EWC", "spectral", "accuracy", "final"),
        ("Separate heads forget less", "none, many heads", "accuracy", "final"),
    ],
    "plasticity": [
        ("Plasticity is lost: narrow tanh", "narrow tanh: fresh", "stream", "test"),
        ("FTLE falls: narrow tanh", "narrow tanh: fresh", "stream", "ftle"),
        ("FTLE rises: wide tanh", "wide tanh: plain", "stream", "ftle"),
    ],
}
"""The start of a claim, and the experiment, table and column that make it true when they are
high."""


def verdict_with(study, results, value, statement, experiment, table, column):
    """The verdict on three copies of the one seed, with one column of one experiment replaced."""
    tables = {
        name: pd.concat([rows.assign(seed=seed) for seed in range(3)], ignore_index=True)
        for name, rows in results.tables.items()
    }
    tables[table].loc[tables[table].experiment == experiment, column] = value
    claims = study.claims(replace(results, tables=tables))
    return next(claim.verdict for claim in claims if claim.statement.startswith(statement))


@pytest.mark.parametrize("name", COMMANDS)
def test_smoke_scale_runs_offline_and_its_claims_follow_planted_results(name, tmp_path):
    result = CliRunner().invoke(app, [name, "--out", str(tmp_path), "--scale", "smoke"])
    assert result.exit_code == 0, result.output
    summary, html = (
        json.loads((tmp_path / "summary.json").read_text()),
        (tmp_path / "report.html").read_text("utf-8"),
    )
    assert len(summary["jobs"]) == len(experiments(name, "smoke"))
    undefined = [claim["statement"] for claim in summary["claims"] if claim["mean"] is None]
    assert not undefined
    assert html.index("<table data-plain") < html.index('class="plot"')
    study = import_module(f"case_studies.{name}").STUDY
    results = collect(study.experiments("smoke"), 1, tmp_path)
    for planted in PLANTED[name]:
        verdicts = [verdict_with(study, results, value, *planted) for value in (1e3, -1e3)]
        assert verdicts == ["holds", "does not hold"], planted


def test_a_missing_data_folder_is_a_short_error(tmp_path):
    result = CliRunner().invoke(app, ["low_rank", "--out", str(tmp_path), "--data", "./absent"])
    assert result.exit_code == 2 and "does not exist" in result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_paper_scale_builds_each_network_and_takes_a_step(name, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **rest: create(name, **rest))
    distinct = {}
    for x in experiments(name, "paper"):
        distinct[x.network.func, str(x.network.keywords), x.data.size, getattr(x, "regime", "")] = x
    for x in distinct.values():
        shape = (2,) if getattr(x, "points", None) else (x.data.channels, x.data.size, x.data.size)
        batch = torch.randn(2, *shape), torch.arange(2)
        if isinstance(x, Forecast):
            model = x.model(Images(TensorDataset(*batch), TensorDataset(*batch), [0, 0]), 0)
        else:
            model = x.network(shape, 2)
        *_, head, _ = model.parameters()
        before = head.clone()
        next(train_stream(model, [batch], 2, Method(), replace(x.schedule, epochs=1)))
        assert head.isfinite().all() and not torch.equal(head, before), x.name


def test_each_regime_frees_only_its_own_weights():
    free = {}
    for x in experiments("low_rank", "smoke"):
        if isinstance(x, Forecast):
            named = x.model(load(x.data), 0).named_parameters()
            free[x.regime] = [name for name, weight in named if weight.requires_grad]
    head = ["5.weight", "5.bias"]
    assert free["frozen backbone"] == head
    assert free["adapters"] == [f"{n}.{x}.weight" for n in (1, 3) for x in ("down", "up")] + head
    assert len(free["full fine-tuning"]) == 6


def test_a_fresh_network_starts_as_the_streams_does_and_then_parts_from_it(tmp_path):
    named = {x.name: x for x in experiments("plasticity", "smoke") if isinstance(x, LongStream)}
    exponents = []
    for x in (named["narrow tanh: plain"], named["narrow tanh: fresh"]):
        torch.manual_seed(0)
        exponents.append(x.run(load(x.data), 0, tmp_path)["stream"].ftle)
    assert (exponents[0] == exponents[1]).tolist() == [True, False, False]
