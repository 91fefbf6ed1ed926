import math
from dataclasses import replace

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import roc_auc_score

from cl_interp import Findings
from cl_interp.analyses import ftle, images, ntk, probes


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 2)), min_size=1))
def test_the_auc_matches_scikit_learn_within_each_group(rows):
    table = pd.DataFrame(rows, columns=["score", "forgotten", "group"])
    mixed = [part for _, part in table.groupby("group") if part.forgotten.nunique() == 2]
    found = images.auc(table.score, table.forgotten, table.group)
    assert found.images == sum(map(len, mixed))
    total = sum(len(part) * roc_auc_score(part.forgotten, part.score) for part in mixed)
    assert found.value == approx(total / found.images if mixed else math.nan, nan_ok=True)


def test_the_error_of_a_random_score_is_that_of_the_rank_sum_test():
    scores, forgotten = (
        pd.Series(np.random.default_rng(0).random(1000)),
        pd.Series(range(1000)) < 300,
    )
    expected = math.sqrt(1001 / (12 * 300 * 700))
    assert images.auc(scores, forgotten, 0 * scores).error == approx(expected, rel=0.05)


def test_each_analysis_lands_on_the_right_image(replayed):
    analyses = probes.ANALYSIS, ftle.analysis(images=30), ntk.analysis(images=20, modes=2)
    context = replace(replayed, findings={x.name: x.compute(replayed) for x in analyses})
    plain = images.ANALYSIS.compute(context).tables["images"]
    blamed = plain[["task", "before", "after", "id"]].assign(
        site="features", feature=plain.id, feature_blame=0.0, exposure=-1.0 * plain.forgotten
    )
    both = pd.concat([blamed.sample(frac=1, random_state=0), blamed.assign(site="0", feature=-1)])
    context = replace(
        context, findings={**context.findings, "features": Findings({"images": both})}
    )
    findings = images.ANALYSIS.compute(context)
    table = findings.tables["images"]

    assert table.feature.tolist() == table.id.tolist() == list(range(160))
    assert table.groupby("task").right_after.mean().tolist() == approx(context.accuracy()[2][:2])
    probe = context.findings["probes"].summary["probe_accuracy"][2][:2]
    assert table.groupby("task").probe_right.mean().tolist() == approx(probe)
    assert (table.margin_after > 0).equals(table.right_after)
    assert table[["ntk_head", "ftle", "ntk_network"]].count().tolist() == [160, 60, 40]
    assert table.dropna(subset="ntk_network").ftle.notna().all()
    row = table.dropna().iloc[-1]
    weight, h = context.network(1).model[0].weight, context.activations(1, 1, "test")[row.id - 80]
    jacobian = (1 - h**2)[:, None] * weight.cpu()
    assert row.ftle == approx(math.log(np.linalg.norm(jacobian, 2)), abs=0.01)

    scores = findings.tables["predictors"].query("within == 'task'").set_index("predictor")
    assert (scores.auc["exposure"], scores.auc["feature_blame"]) == approx((0, 0.5))
    assert scores.knows["margin_change"] == "sees the outcome"
