"""What a checkpoint holds of its method beside the network: class means, a buffer, its name."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from natsort import natsorted
from torch import Tensor

from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.names import splits
from cl_interp.errors import InputError

CLASS_MEANS = ("class_means", "_class_means", "exemplar_means")
"""The names under which nearest-mean methods keep what they predict with."""
PROTOTYPES = (*CLASS_MEANS, "prototypes", "_protos", "protos")
"""With those that some methods use only in training."""
_OTHER_RULES = {
    r"bic|er(_ace)?_tricks": (
        "corrects the bias of its newest classes by two factors that the file does not hold. Copy "
        "them from the log into `bias_correction`"
    ),
    r"icarl_\w+|ccic|(xder_)?rpc\w*": (
        "predicts by a rule of its own, and not by the network's head. Give that rule as a "
        "`classifier`"
    ),
}
"""Mammoth's methods whose backbone, alone, is not what they predict with."""


def method_name(contents: Contents) -> str:
    """The method that the file's arguments name, as Mammoth's do, or nothing."""
    name = contents.values.get("args.model")
    return name.lower().replace("-", "_") if isinstance(name, str) else ""


def declared_classifier(contents: Contents, corrected: bool) -> str:
    """What the file says that its method predicts with: "head" or "nearest_mean". A method that
    needs more is refused, unless its bias is `corrected`."""
    name = method_name(contents)
    if name == "icarl" or any(saved_vectors(contents, x) is not None for x in CLASS_MEANS):
        return "nearest_mean"
    for methods, rule in _OTHER_RULES.items():
        if re.fullmatch(methods, name) and not corrected:
            raise InputError(
                f"The checkpoints are of the method {name!r}, which {rule} under [model]. To study "
                'the saved head all the same, set classifier = "head".'
            )
    return "head"


def saved_vectors(contents: Contents, name: str) -> Float[Tensor, "vector width"] | None:
    """The matrix, or the list of vectors, that is saved as `name` under any prefix."""
    entries: Mapping[str, Any] = contents.tensors | contents.values
    arrays = {k: x for k, x in entries.items() if isinstance(x, Tensor | np.ndarray | list)}
    pattern = re.compile(rf"{re.escape(name)}(\.\d+)?")
    found: dict[str, list[Tensor]] = {}
    for key in natsorted(arrays):
        for prefix, rest in splits(key):
            if pattern.fullmatch(rest) and len(array := arrays[key]):
                values = array if isinstance(array, Tensor) else torch.tensor(np.array(array))
                found.setdefault(prefix, []).append(torch.atleast_2d(values.float()))
    return torch.cat(found[min(found, key=len)]).flatten(1) if found else None


def saved_buffer(
    contents: Contents,
) -> tuple[Float[Tensor, "image *shape"], Int[Tensor, " image"]] | None:
    """The images, from 0 to 1, and the right outputs in a buffer saved as Mammoth saves it. Its
    unfilled places are left out."""
    images, targets = (contents.tensors.get(f"buffer.{name}") for name in ("examples", "labels"))
    if images is None or targets is None:
        return None
    filled = images.flatten(1).any(1) & (targets >= 0)
    return images[filled] / (255 if images.dtype == torch.uint8 else 1), targets[filled].long()
