"""The data from which the report's script draws its views of tasks, classes, features and
images."""

import base64
import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cl_interp.catalogue.images import BANDS, IMAGE
from cl_interp.catalogue.stage import Catalogue
from cl_interp.features.stability import STABLE
from cl_interp.report import names
from cl_interp.report.task_section import shown_features
from cl_interp.report.units import factor
from cl_interp.result_files.saved import SavedResult
from cl_interp.result_files.tables import PAIR_COLUMNS

_FEATURE = ["site", "feature"]
_OF_TEXT = ("passages", "lost_tokens")


def page_data(result: SavedResult, catalogue: Catalogue, partial: bool = False) -> dict[str, Any]:
    """Each table as its columns. A `partial` page has one view, and no links."""
    manifest, main, units = result.run.manifest, result.main_tables, result.run.units
    known = catalogue.history[_FEATURE].drop_duplicates()
    accounts = [*PAIR_COLUMNS, "accuracy_before", "accuracy_after", "lost"]
    gains = [*PAIR_COLUMNS, "feature", "accuracy_gain_firing", "accuracy_gain_elsewhere"]
    tables = vars(catalogue) | {
        "fates": _fates(main.features).merge(known, on=_FEATURE),
        "accounts": main.accounts.reindex(columns=accounts),
        "specificity": main.specificity.reindex(columns=gains),
        "concepts": concept_images(result).head(0 if partial else None),
    }
    return {
        "title": names.title(manifest),
        "partial": partial,
        "oneDataSet": manifest.is_one_data_set,
        "example": manifest.kind,
        "steps": [names.step_name(manifest, s) for s in manifest.in_order],
        "scenario": manifest.scenario,
        "units": {"name": units.name, "unit": units.unit, "factor": factor(units)},
        "stable": STABLE,
        "bands": BANDS,
        "labels": manifest.names,
        "checkpoints": [names.checkpoint_name(manifest, s) for s in manifest.layout.tasks],
        "tasks": [
            {
                "task": task,
                "later": manifest.later(task),
                "images": result.run.tasks[task].test_images,
            }
            for task in manifest.distinct_tasks
        ],
        "accuracy": result.summary["accuracy"],
        "sites": [{"name": site, "grid": manifest.sites[site].grid} for site in manifest.studied],
        "pairs": [pair._asdict() for pair, _ in result.run.latents],
        "tables": {
            name: {key: _column(x) for key, x in table.items()} for name, table in tables.items()
        },
    }


def concept_images(result: SavedResult) -> pd.DataFrame:
    """The top images of each pair's leading features, the most blamed first."""
    parts = [
        own.faces[own.faces.feature.isin(shown_features(own).feature)]
        for own in (result.main_tables.of_pair(pair) for pair, _ in result.run.latents)
        if len(own.faces)
    ]
    columns = [*PAIR_COLUMNS, "feature", "row", "value"]
    return pd.concat(parts)[columns] if parts else pd.DataFrame(columns=columns)


def about_feature(catalogue: Catalogue, site: str, feature: int) -> Catalogue:
    """The part of a catalogue that one feature's view shows."""
    own = {}
    for name in ("history", "neighbours", "firing", "support", "examples", "steps"):
        table = getattr(catalogue, name)
        own[name] = table[(table.site == site) & (table.feature == feature)]
    examples, near = catalogue.examples, own["neighbours"].neighbour
    theirs = examples[(examples.site == site) & examples.feature.isin(near) & (examples.band == 0)]
    own["examples"] = pd.concat([own["examples"], theirs])
    images = catalogue.images.merge(own["examples"][IMAGE].drop_duplicates())
    own |= {name: getattr(catalogue, name).head(0) for name in ("image_features", *_OF_TEXT)}
    return replace(catalogue, **own, images=images)


def about_image(catalogue: Catalogue, image: pd.DataFrame, features: pd.DataFrame) -> Catalogue:
    """Likewise for one row of `images`, with its rows of `image_features`."""
    examples, others = catalogue.examples.head(0), None
    if len(features):
        examples = catalogue.examples.query("band == 0").merge(features[_FEATURE])
        others = catalogue.images.merge(examples[IMAGE].drop_duplicates())
    images = pd.concat([image, others]).drop_duplicates(IMAGE)
    empty = {
        name: getattr(catalogue, name).head(0)
        for name in ("history", "neighbours", "firing", "support", "steps", *_OF_TEXT)
    }
    return replace(catalogue, **empty, examples=examples, images=images, image_features=features)


def _fates(features: pd.DataFrame) -> pd.DataFrame:
    """Each feature at the later checkpoint of each pair."""
    keys = [*PAIR_COLUMNS, "feature"]
    old, new = (
        features[features.checkpoint == features[end]].set_index(keys)
        for end in ("before", "after")
    )
    kept = ["fate", "blame", "frequency", "information", "drift_angle"]
    changes = {
        "strength": new.strength / old.strength,
        "readout_change": new.readout_angle - old.readout_angle,
    }
    return new.reindex(columns=kept).assign(**changes).reset_index()


def _column(values: pd.Series) -> Any:
    """A list; or, for words that repeat, the words and each row's place among them."""
    if values.dtype.kind == "f":
        return _rounded(values.to_numpy())
    items = [_plain(x) for x in values.tolist()]
    if items and isinstance(items[0], str) and 2 * len(words := dict.fromkeys(items)) < len(items):
        places = {word: place for place, word in enumerate(words)}
        return {"words": list(words), "places": [places[x] for x in items]}
    return items


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | list):
        array = np.asarray(value)
        return _rounded(array) if array.dtype.kind == "f" else array.tolist()
    return None if pd.isna(value) else value


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{x:.4g}") if math.isfinite(x) else None for x in values.tolist()]
