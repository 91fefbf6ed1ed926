import json
from dataclasses import replace
from functools import partial
from importlib import import_module

import pandas as pd
import pytest
import timm
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from case_studies.__main__ import COMMANDS, app
from case_studies.data import Images, load
from case_studies.face_to_forgetting import measures, plantings
from case_studies.low_rank.forecasts import Forecast
from case_studies.plasticity.stream import LongStream
from case_studies.prevention import at_equal_accuracy
from case_studies.sweep import Results, collect
from cl_interp.training import Method, train_stream


def experiments(name, scale):
    return import_module(f"case_studies.{name}").STUDY.experiments(scale)


REAL_CONTROLS = ("face_to_forgetting", "prevention")
"""Their controls are changes to a trained network, which at smoke scale has too few features."""


def thrice(results):
    """The one seed as three, so that any value on the right side of its bound decides."""
    tables = {
        name: pd.concat([rows.assign(seed=seed) for seed in range(3)], ignore_index=True)
        for name, rows in results.tables.items()
    }
    return replace(results, tables=tables)


def distance(claim, values):
    """How far a measure lies outside its claim's bounds; negative inside them."""
    return max(claim.above - values.mean(), values.mean() - claim.below)


@pytest.mark.parametrize("name", COMMANDS)
def test_smoke_scale_runs_offline_and_gets_the_known_verdicts_of_its_controls(name, tmp_path):
    result = CliRunner().invoke(app, [name, "--out", str(tmp_path), "--scale", "smoke"])
    assert result.exit_code == 0, result.output
    summary, html = (
        json.loads((tmp_path / "summary.json").read_text()),
        (tmp_path / "report.html").read_text("utf-8"),
    )
    assert len(summary["jobs"]) == len(experiments(name, "smoke"))
    assert not [x["statement"] for x in summary["claims"] if x["mean"] is None and not x["unfair"]]
    assert html.index("<table data-plain") < html.index('class="plot"')
    study = import_module(f"case_studies.{name}").STUDY
    claims = study.claims(thrice(collect(study.experiments("smoke"), 1, tmp_path)))
    for claim in (x for x in claims if not x.unfair):
        assert claim.positive.name != claim.negative.name
        if name not in REAL_CONTROLS:
            # On one seed a negative control may stray past a bound of zero, but not far.
            planted, null = (distance(claim, x.values) for x in (claim.positive, claim.negative))
            assert planted < 0 and null > planted / 3, claim.statement


def sparse_rows(seed, features=24, width=12):
    random = torch.Generator().manual_seed(seed)
    values = torch.rand(2000, features, generator=random)
    return (values > 0.9) * values @ torch.randn(features, width, generator=random)


def test_the_layer_measures_find_planted_changes_and_none_in_a_rigid_turn():
    middle, late, random = sparse_rows(0), sparse_rows(1), torch.Generator().manual_seed(0)
    squeezed = middle * torch.logspace(0, -1, 12)
    first, second = (plantings.blurred(squeezed, random) for _ in range(2))
    assert measures.capacity_gain(squeezed, plantings.whitened(squeezed), 0) > 1.2
    assert measures.capacity_gain(first, second, 0) == pytest.approx(1, abs=0.03)
    assert measures.reappearance(late, middle, middle + late, 0) > 0.1
    assert measures.reappearance(late, first, second, 0) == pytest.approx(0, abs=0.02)


def test_overlap_lowers_the_room_left_and_fading_does_not():
    axes = torch.eye(4)
    assert measures.room_left(axes, axes * torch.tensor([[0.1], [1], [1], [1]])).tolist() == [1] * 4
    assert measures.room_left(axes, axes[[0, 0, 2, 3]]).tolist() == [0.5, 0.5, 1, 1]


def test_a_method_is_judged_at_its_best_strength_that_still_learns_the_new_task():
    columns = ["method", "validation_new", "validation_lost", "lost"]
    rows = [("plain", 80, 20, 21), ("a", 79, 10, 11), ("a", 70, 0, 1), ("b", 60, 0, 2)]
    arms = pd.DataFrame(rows, columns=columns).assign(seed=0, strength=[0.0, 1.0, 3.0, 1.0])
    results = Results([], {"arms": arms}, pd.DataFrame(), [])
    assert [at_equal_accuracy(results, x).item() for x in "ab"] == [11, 21]
    # One seed on which "a" just misses, by chance, does not fall back on plain training.
    unlucky = arms.assign(seed=1, validation_new=[80, 77.5, 70, 60])
    results = Results([], {"arms": pd.concat([arms, unlucky])}, pd.DataFrame(), [])
    assert at_equal_accuracy(results, "a").tolist() == [11, 11]


def test_a_missing_data_folder_is_a_short_error(tmp_path):
    result = CliRunner().invoke(app, ["low_rank", "--out", str(tmp_path), "--data", "./absent"])
    assert result.exit_code == 2 and "does not exist" in result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_paper_scale_builds_each_network_and_takes_a_step(name, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **rest: create(name, **rest))
    distinct = {}
    for x in (x for x in experiments(name, "paper") if hasattr(x, "network")):
        x = replace(x, network=partial(x.network))
        distinct[x.network.func, str(x.network.keywords), x.data.size, getattr(x, "regime", "")] = x
    for x in distinct.values():
        shape = (
            (2,)
            if getattr(x, "points", hasattr(x, "same_class"))
            else (x.data.channels, x.data.size, x.data.size)
        )
        batch = torch.randn(2, *shape), torch.arange(2)
        if isinstance(x, Forecast):
            model, tokens = x.prepared(Images(TensorDataset(*batch), TensorDataset(*batch), [0, 0]))
            batch = tokens.train.tensors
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
            named = x.prepared(load(x.data))[0].named_parameters()
            free[x.regime] = [name for name, weight in named if weight.requires_grad]
    head = ["head.weight", "head.bias"]
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    assert free["frozen backbone"] == head
    assert (
        free["adapters"]
        == [f"blocks.0.{n}.{x}.weight" for n in layers for x in ("down", "up")] + head
    )
    assert len(free["fine-tuning"]) == 16


def test_a_fresh_network_starts_as_the_streams_does_and_then_parts_from_it(tmp_path):
    named = {x.name: x for x in experiments("plasticity", "smoke") if isinstance(x, LongStream)}
    exponents = []
    for x in (named["narrow tanh: plain"], named["narrow tanh: fresh"]):
        torch.manual_seed(0)
        exponents.append(x.run(load(x.data), 0, tmp_path)["stream"].ftle)
    assert (exponents[0] == exponents[1]).tolist() == [True, False, False]
