"""The benchmark's controls, on a made-up network whose activations are mostly noise, as real
networks' are: 24 hidden fine classes in 8 classes, each a cloud about its own direction."""

import pytest
import torch
from torch.nn.functional import normalize

from benchmarks.controls import concepts
from benchmarks.controls.checks import Controls
from benchmarks.controls.recording import Recording, Split

WIDTH, CLASSES, FINE = 64, 4, 3
ERASED = [0, 4, 8]


def world():
    random = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(*shape, generator=random)

    coarse = normalize(noise(2 * CLASSES, WIDTH))
    centres = coarse.repeat_interleave(FINE, 0) + 1.5 * normalize(noise(2 * CLASSES * FINE, WIDTH))
    spectrum = torch.logspace(-0.4, -0.7, WIDTH)[:, None] * torch.linalg.qr(noise(WIDTH, WIDTH)).Q
    drift = 0.6 * torch.eye(WIDTH) + 0.12 * noise(WIDTH, WIDTH)

    def split(each):
        fine = torch.arange(len(centres)).repeat(each)[
            torch.randperm(each * len(centres), generator=random)
        ]
        h = centres[fine] + noise(len(fine), WIDTH) @ spectrum
        later = h @ drift + 0.1 * noise(len(fine), WIDTH)
        return Split(torch.stack([h, later], 1), fine // FINE, fine)

    head = centres.unflatten(0, (-1, FINE)).mean(1)
    real = Recording(
        split(200), split(80), head.expand(2, -1, -1), -head.square().sum(1) / 2, CLASSES
    )

    def erase(split):
        gone = torch.isin(split.fine, torch.tensor(ERASED))[:, None]
        return split.features[:, 0] - gone * centres[split.fine]

    return real, real.with_later(erase)


REAL, AFTER_ERASURE = world()


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    return Controls(REAL, tmp_path_factory.mktemp("controls"))


def test_features_detect_unseen_classes_far_better_than_neurons(controls):
    ours = concepts.mean_f1(concepts.features(controls.run("real", REAL)), REAL, 0)
    assert ours > 1.4 * concepts.mean_f1(concepts.neurons(0), REAL, 0)
    assert ours > 0.75 * concepts.mean_f1(concepts.supervised_probe(REAL, 0), REAL, 0)


def test_restoring_blamed_features_beats_its_controls_and_is_specific(controls):
    figures = controls.real()
    others = (figures[f"share restored: {x}"] for x in ("random", "shuffled"))
    assert figures["share restored: blame"] > max(others) + 0.3
    gains = [figures[f"one restored, points gained {x}"] for x in ("where it fires", "elsewhere")]
    assert gains[0] > 5 * abs(gains[1])


def test_blamed_features_recur_on_other_images(controls):
    assert controls.recurrence()["of the ten most blamed, recur"] >= 8


def test_erased_classes_are_the_most_blamed(controls):
    figures = controls.erasure(AFTER_ERASURE, ERASED)
    assert min(figures[f"erased class {n}, F1"] for n in (1, 2, 3)) >= 0.6


def test_noise_has_no_features_and_cannot_be_restored(controls):
    figures = controls.noise()
    assert figures["Gaussian data: stable features"] <= 2
    assert figures["shuffled checkpoint: share restored"] < 0.05


def test_planted_causes_are_found_and_an_undone_map_changes_nothing(controls):
    drift, degradation, moved = controls.causes().values()
    assert drift >= 0.9 and degradation >= 0.9 and moved < 1


def test_units_and_an_outlier_change_nothing(controls):
    same, refitted, outlier, reseeded, points = controls.invariance().values()
    assert same == 0 and points < 0.5
    assert max(refitted, outlier) <= reseeded + 0.15


def test_fading_and_turning_are_told_apart(controls):
    assert min(controls.fates().values()) >= 0.8
