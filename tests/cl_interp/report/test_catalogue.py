"""What the views and the overview say, on networks whose features and damage are known."""

import numpy as np
import pandas as pd
import pytest
import torch

import cl_interp
from cl_interp.catalogue import classes, history, images
from cl_interp.report.overview import overview
from cl_interp.study.layout import Layout
from crosscoders import Crosscoder
from tests.cl_interp import planted


def true_features(batches, config):
    """The planted features, read from the first checkpoint."""
    encoder = torch.zeros(planted.FEATURES, *batches[0].shape[1:])
    encoder[:, 0] = planted.AXES[:, : planted.FEATURES].T
    return Crosscoder(encoder, torch.full((planted.FEATURES,), -1e-3), encoder, encoder[0] * 0)


def run(out, after, **settings):
    given = {"dictionary": {"method": true_features}, "tasks": planted.tasks(600, 300)}
    return cl_interp.run(planted.study(after, **given | settings), out)


@pytest.fixture(scope="module")
def erased(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "MOST_IMAGES", 250)
        return run(
            tmp_path_factory.mktemp("erased"), planted.damaged("degradation"), class_names="abcd"
        )


def test_features_are_named_by_their_classes_and_nuisance_by_none(erased):
    assert erased.catalogue.features.name.tolist() == [*"aaabbbcccddd", *["many classes"] * 8]
    support = erased.catalogue.support.query("feature == 0 and label == 0").iloc[0]
    assert support.before == pytest.approx(1.1 / 3, abs=0.1) and abs(support.after) < 0.02


def test_the_erased_features_fade_and_the_others_are_steady(erased):
    features = erased.catalogue.features
    assert features.course.tolist() == ["fades"] * 6 + ["steady"] * 14
    assert set(features.fades[:6]) == {1}


def test_examples_cover_a_features_range_among_the_images_kept(erased):
    catalogue, latents = erased.catalogue, erased.latents(0)
    assert len(catalogue.images) == 250 and len(catalogue.examples.merge(catalogue.images)) == len(
        catalogue.examples
    )
    own = catalogue.examples.query("feature == 0")
    assert own.value.tolist() == latents[own.row.tolist(), 0].tolist()
    assert own.value.iloc[0] == latents[:, 0].max() and set(own.band) == {0, 1, 2, 3}


def test_an_image_that_the_report_does_not_keep_is_read_from_the_store(erased):
    row = min(set(range(300)) - set(erased.catalogue.images.query("task == 0").row))
    margin = float(erased.context.margins(0, 0)[row])
    assert f'"margin":[[{float(f"{margin:.4g}")},' in erased.image(0, row).html


def test_what_is_gone_is_not_blamed_on_the_head(erased):
    said = overview(erased)
    assert said.verdict == "It forgot." and said.causes[0].name in ("degradation", "competition")
    assert any(remedy.startswith("Protect the backbone") for remedy in said.remedies)


@pytest.mark.parametrize(
    ("cause", "verdict", "remedy"),
    [
        ("competition", "It forgot.", "Replace the head"),
        (None, "No forgetting was found.", "Nothing"),
    ],
)
def test_the_remedy_follows_the_evidence(tmp_path, cause, verdict, remedy):
    said = overview(run(tmp_path, planted.damaged(cause), scenario="class" if cause else "task"))
    assert said.verdict == verdict and [x[: len(remedy)] for x in said.remedies] == [remedy]


def test_a_course_has_events_and_a_wobble_has_none():
    strength = [[1, 0.6, 0.55, 0.9], [0.1, 0.6, 1, 0.9], [1, 0.4, 0.7, 0.3], [0, 1, 0.2, 0.9]]
    assert history.course_table(np.array(strength)).to_numpy().tolist() == [
        ["steady", -1, -1, -1],
        ["appears", 2, -1, -1],
        ["fades", -1, 1, -1],
        ["returns", 1, 2, 3],
    ]


def test_neighbours_are_the_nearest_by_cosine():
    directions = torch.randn(2, 30, 4, generator=torch.Generator().manual_seed(0))
    flat = torch.cat(list(directions), 1)
    cosines = torch.cosine_similarity(flat[:, None], flat, dim=2).fill_diagonal_(-1)
    nearest = history.neighbour_table(directions).groupby("feature").neighbour.first()
    assert nearest.tolist() == cosines.argmax(1).tolist()


def test_a_feature_of_one_domain_is_named_by_it():
    layout = Layout("domain", ((0, 1), (0, 1)), {0: "cat", 1: "dog"})
    firing = pd.DataFrame(
        {"feature": [0, 0, 1, 1], "task": [1, 1, 0, 1], "label": [0, 1, 1, 1], "share": 0.5}
    )
    assert classes.feature_names(firing, layout, 2).tolist() == ["many classes in task 1", "dog"]
