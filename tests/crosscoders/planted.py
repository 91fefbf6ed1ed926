"""Activations made from known features, and how well a crosscoder finds them."""

import torch
from torch.nn.functional import cosine_similarity, normalize

from crosscoders import Crosscoder


def planted(rows=4000, features=32, width=24, active=2, seed=0):
    """(activations, true directions): each feature fades and turns by its own amount."""
    random = torch.Generator().manual_seed(seed)
    before, other = normalize(torch.randn(2, features, width, generator=random), dim=2)
    ratio, turn = torch.rand(2, features, 1, generator=random)
    after = (0.3 + 0.9 * ratio) * normalize(before + 1.5 * turn * other)
    truth = torch.stack([before, after], 1)
    firing, size = torch.rand(2, rows, features, generator=random)
    z = (firing < active / features) * (0.5 + size)
    noise = 0.01 * torch.randn(rows, 2, width, generator=random)
    return torch.tensordot(z, truth, dims=1) + noise + 2, truth


def recovery(coder, truth):
    """(share found at cosine over 0.95, median errors in length ratio and in degrees turned)."""
    cosine, match = (normalize(truth.flatten(1)) @ normalize(coder.directions.flatten(1)).T).max(1)

    def change(d):
        angle = cosine_similarity(d[:, 0], d[:, 1]).clamp(-1, 1).acos().rad2deg()
        return torch.stack([d[:, 1].norm(dim=1) / d[:, 0].norm(dim=1), angle])

    errors = (change(coder.directions[match]) - change(truth)).abs().median(1).values
    return float((cosine > 0.95).float().mean()), *errors.tolist()


def random_coder(kind="topk", latents=12, checkpoints=2, width=5, seed=0):
    random = torch.Generator().manual_seed(seed)
    shape = (latents, checkpoints, width)
    weights = [torch.randn(s, generator=random) for s in (shape, shape[:1], shape, shape[1:])]
    thresholds = {"batchtopk": 0.7, "matryoshka": 0.7, "jumprelu": 2 * weights[1].flip(0).abs()}
    prefixes = (2, 6) if kind == "matryoshka" else ()
    return Crosscoder.from_tensors(*weights, kind, 3, thresholds.get(kind, 0.0), prefixes)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_bits(a, b):
    (tensors, settings), (others, other_settings) = a.parts(), b.parts()
    return settings == other_settings and all(torch.equal(x, others[n]) for n, x in tensors.items())
