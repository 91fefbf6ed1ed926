from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toy_models import closed_forms
from toy_models.reader import expected_loss, random_reader
from toy_models.tasks import random_task, seeded
from toy_models.training import Training, learn

SIZES = {
    "seed": st.integers(0, 10**6),
    "features": st.integers(6, 14),
    "outputs": st.integers(1, 2),
}


def problem(seed, features, outputs):
    """Two tasks, each lacking some features, and probes of unequal length."""
    generator = seeded(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    def task():
        used = (uniform(features) < 0.7) | (torch.arange(features) == 0)
        return random_task(
            used * (0.1 + 0.2 * uniform(features)), generator, uniform(features), outputs
        )

    reader = random_reader(features, 5, generator, probes=2, outputs=outputs, dtype=torch.float64)
    return replace(reader, probes=reader.probes * (0.5 + uniform(2, outputs, 1))), task(), task()


def converged(reader, task, probe):
    """Gradient descent, for as long as the problem's condition number needs."""
    moments = torch.linalg.eigvalsh(task.second_moment)
    curvatures = moments[moments > 1e-9, None] * torch.linalg.svdvals(reader.probe(probe)) ** 2
    steps = int(14 * curvatures.max() / curvatures.min())
    return learn(reader, task, probe, Training(steps=steps, rate=float(1 / curvatures.max())))[-1]


def assert_matches(predicted, measured):
    assert measured.norm() > 0
    assert (predicted - measured).norm() <= 1e-4 * measured.norm()


@given(**SIZES, rate=st.floats(0.01, 2))
def test_one_step(seed, features, outputs, rate):
    reader, _, task = problem(seed, features, outputs)
    stepped = learn(reader, task, 1, Training(steps=1, rate=rate))[-1]
    predicted = closed_forms.feature_update(reader.directions, reader.probe(1), task, rate)
    assert_matches(predicted, stepped.directions - reader.directions)


@settings(max_examples=10)
@given(**SIZES)
def test_the_converged_change_and_the_rise_in_loss(seed, features, outputs):
    start, old, new = problem(seed, features, outputs)
    before = converged(start, old, 0)
    after = converged(before, new, 1)
    phi, old_probe, probe = before.directions, before.probe(0), before.probe(1)
    assert_matches(closed_forms.converged_change(phi, probe, new), after.directions - phi)
    rise = expected_loss(after, old, 0) - expected_loss(before, old, 0)
    assert_matches(closed_forms.loss_rise(phi, old_probe, old, probe, new), rise)
