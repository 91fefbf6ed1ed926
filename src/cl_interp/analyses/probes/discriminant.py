"""Linear discriminants, which let one sample's means be paired with another's covariance."""

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.analyses.moments import ROUNDING, Moments, ratio
from cl_interp.analyses.probes.logistic import NEVER
from cl_interp.models.readouts import Head


def discriminant(moments: Moments, covariance: Float[Tensor, "width width"] | None = None) -> Head:
    """LDA with equal priors, from the means in `moments`. With no covariance it picks the nearest
    mean; with a singular one it ignores the directions that have no variance."""
    centre = moments.means[moments.present].mean(0)
    weight = offsets = (moments.means - centre) * moments.present[:, None]
    if covariance is not None:
        weight = offsets @ torch.linalg.pinv(covariance.double(), rtol=ROUNDING**2, hermitian=True)
    bias = -(weight * (centre + offsets / 2)).sum(1)
    return Head(weight, bias.where(moments.present, NEVER))


def mean_inflation(sample: Moments, population: Moments) -> float:
    """How many times farther from the centre of the population's means a sample's means lie."""
    centre = population.means[population.present].mean(0)
    lengths = ((x.means - centre)[sample.present].norm(dim=1).sum() for x in (sample, population))
    return ratio(*lengths)
