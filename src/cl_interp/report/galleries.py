"""Rows of images: those that excite a feature, and those that were forgotten."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from cl_interp.features.stability import STABLE
from cl_interp.report.page import Gallery, Strip
from cl_interp.result_files.thumbnails import Thumbnails
from cl_interp.store.manifest import Manifest

_HEAT = torch.tensor([255.0, 200.0, 0.0]).view(3, 1, 1)


def feature_gallery(
    manifest: Manifest, thumbnails: Thumbnails, shown: pd.DataFrame, examples: pd.DataFrame
) -> Gallery:
    """Each feature's top images and, at an inner site, its heat maps before and after."""
    strips, mapped = [], False
    for feature in shown.itertuples():
        top = examples[examples.feature == feature.feature]
        chosen = thumbnails.at(top.row.tolist())
        images, names = chosen.pixels, [manifest.names[label] for label in chosen.labels.tolist()]
        strips.append(
            Strip(f"Feature {feature.feature}: {feature.fate}", images, names, _note(feature))
        )
        grid = manifest.sites[feature.site].grid
        if grid and len(top) and "heat_before" in top and top.heat_before.notna().all():
            heat = torch.tensor(np.array([list(top.heat_before), list(top.heat_after)])).float()
            heat, mapped = (heat / heat[0].max().clamp_min(1e-12)).unflatten(2, grid), True
            for maps, checkpoint in zip(heat, (feature.before, feature.after), strict=True):
                strips.append(
                    Strip(
                        "", _overlay(images, maps), note=f"where it is at checkpoint {checkpoint}"
                    )
                )
    caption = (
        "The test images on which each feature is largest. Blame is its part of the fall in the "
        "margin, in logits. R² is how well the earlier and the later checkpoint, each alone, "
        "predict it."
    )
    if mapped:
        caption += (
            " Yellow marks where each checkpoint, alone, shows the feature, on one scale for both."
        )
    return Gallery(strips, caption)


def _note(feature: Any) -> str:
    fit = f"(R² {feature.recoverability_before:.2f} → {feature.recoverability:.2f})"
    information = {
        "hidden": f"Hidden, not lost {fit}.",
        "weakened": f"Partly lost {fit}.",
        "lost": f"Lost {fit}.",
    }
    doubt = "" if feature.stability > STABLE else ", too low to trust"
    parts = [
        f"Blame {feature.blame:z.2f}." if pd.notna(feature.blame) else "",
        f"Fires on {feature.frequency:.0%}.",
        f"Stability {feature.stability:.2f}{doubt}." if pd.notna(feature.stability) else "",
        f"Turned {feature.drift_angle:.0f}°." if pd.notna(feature.drift_angle) else "",
        information.get(feature.information, ""),
    ]
    return " ".join(filter(None, parts))


def _overlay(
    images: UInt8[Tensor, "image colour y x"], maps: Float[Tensor, "image row column"]
) -> UInt8[Tensor, "image 3 y x"]:
    heat = torch.nn.functional.interpolate(maps[:, None], images.shape[2:]).clamp(0, 1) * 0.85
    return (0.6 * images.float().mean(1, keepdim=True) * (1 - heat) + _HEAT * heat).byte()


def forgotten_gallery(thumbnails: Thumbnails, confusions: pd.DataFrame) -> Gallery:
    """For each class, images that went from right to wrong."""
    strips = []
    for row in confusions.sort_values("forgotten", ascending=False).to_dict("records"):
        blamed = ", ".join(map(str, row["features"]))
        note = (
            f"{row['forgotten']} of {row['images']} images went from right to wrong; "
            f"{row['taken_for_count']} are now taken for {row['taken_for']}."
        ) + (f" Features most to blame: {blamed}." if blamed else "")
        images = thumbnails.at(list(map(int, row["rows"]))).pixels
        strips.append(Strip(row["class"], images, list(row["rows_taken_for"]), note))
    return Gallery(
        strips, "The images whose margin fell most, each above what it is now taken for."
    )
