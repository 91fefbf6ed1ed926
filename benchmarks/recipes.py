"""The usual ways to do each job without cl-interp."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap


def topk(rows: Tensor, latents: int, k: int, steps: int) -> None:
    """Train a TopK autoencoder with autograd and fused Adam."""
    encoder, decoder = nn.Linear(rows.shape[1], latents), nn.Linear(latents, rows.shape[1])
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
    for batch in torch.randint(len(rows), (steps, 256)):
        pre = encoder(x := rows[batch])
        values, indices = pre.topk(k)
        optimizer.zero_grad()
        decoded = decoder(torch.zeros_like(pre).scatter(1, indices, values.relu()))
        nn.functional.mse_loss(decoded, x).backward()
        optimizer.step()


def collapse(features: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """NC1 by a pseudo-inverse, and the nearest means behind NC4."""
    features, nearest = features.astype(float), NearestCentroid().fit(features, labels)
    means = nearest.centroids_
    within = np.cov((features - means[np.searchsorted(nearest.classes_, labels)]).T, bias=True)
    between = np.linalg.pinv(np.cov(means.T, bias=True), hermitian=True)
    return np.trace(within @ between) / len(means), nearest.predict(features)


def probe(features: Tensor, targets: Tensor, solver: str, tol: float = 1e-4) -> LogisticRegression:
    """scikit-learn's logistic regression."""
    kind = torch.float64 if solver == "newton-cholesky" else torch.float32
    model = LogisticRegression(C=100, solver=solver, tol=tol, max_iter=5000)
    return model.fit(features.to(kind).numpy(), targets.numpy())


def stretches(function: nn.Module, inputs: Tensor) -> Tensor:
    """The largest singular value of each input's whole Jacobian."""
    # The SVD is several times faster on a tall matrix than on a wide one.
    jacobians = (jacrev(function)(x[None]).reshape(-1, x.numel()).T for x in inputs)
    return torch.stack([torch.linalg.svdvals(jacobian)[0] for jacobian in jacobians])


def jacobians(model: nn.Module, inputs: Tensor, outputs: slice = slice(None)) -> list[Tensor]:
    """Each image's Jacobian for each parameter, as in the `torch.func` tutorial on the NTK."""

    def one(weights: dict, x: Tensor) -> Tensor:
        return functional_call(model, weights, (x[None],))[0, outputs]

    found = vmap(jacrev(one), (None, 0))(dict(model.named_parameters()), inputs)
    return [jacobian.flatten(2) for jacobian in found.values()]


def kernel(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """The tangent kernel of two sets of Jacobians."""
    parts = (torch.einsum("Naf,Mbf->NaMb", a, b) for a, b in zip(first, second, strict=True))
    return sum(parts).flatten(2).flatten(0, 1).double()
