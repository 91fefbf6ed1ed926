"""The most blamed features of each account, as rows of pictures."""

import io
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from cl_interp.report.page import Gallery, Strip
from cl_interp.report.page_data import concept_images
from cl_interp.result_files.saved import SavedResult
from cl_interp.result_files.tables import PAIR_COLUMNS

_FEATURES = 6


def concept_galleries(result: SavedResult) -> Iterator[tuple[str, Gallery]]:
    """A named gallery for each pair, if the inputs are images."""
    catalogue = result.catalogue
    if catalogue.features.empty or catalogue.images.picture.isna().any():
        return
    pictures = catalogue.images.set_index(["task", "row"]).picture
    names = catalogue.features.set_index(["site", "feature"]).name
    for (task, site, _, after), own in concept_images(result).groupby(PAIR_COLUMNS, sort=False):
        strips = []
        for feature, top in list(own.groupby("feature", sort=False))[:_FEATURES]:
            pixels = [np.array(Image.open(io.BytesIO(pictures[task, row]))) for row in top.row]
            images = torch.from_numpy(np.stack(pixels)).movedim(3, 1)
            strips.append(Strip(f"Feature {feature}: {names[site, feature]}", images))
        caption = (
            f"Task {task}'s leading features at {site}, and the test images on which each is "
            "largest."
        )
        yield f"task-{task}-{site}-{after}-features", Gallery(strips, caption)
