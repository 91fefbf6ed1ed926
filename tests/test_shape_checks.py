import jaxtyping
import pytest
import torch

from cl_interp.features.regression import Affine, predict_earlier


def test_the_suite_checks_the_shapes_of_functions_and_dataclasses():
    with pytest.raises(jaxtyping.TypeCheckError):
        predict_earlier(torch.ones(5, 2), torch.ones(5, 3))
    with pytest.raises(jaxtyping.TypeCheckError):
        Affine(torch.ones(2), torch.ones(2))
