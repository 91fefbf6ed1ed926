"""Settling the preprocessing from `[data]`, the model's published settings and the images."""

from dataclasses import replace
from pathlib import Path

from cl_interp.checkpoints.architecture import Architecture, require_timm_model
from cl_interp.data.columns import Columns
from cl_interp.data.images import has_colour
from cl_interp.data.preprocessing import Preprocessing, Transform
from cl_interp.data.published import hub_preprocessing, timm_preprocessing
from cl_interp.data.source import Source
from cl_interp.errors import InputError
from cl_interp.plugins import load_object
from cl_interp.study.schema import DataTable


def choose_preprocessing(
    data: DataTable, architecture: Architecture, source: Source, columns: Columns, folder: Path
) -> Preprocessing:
    """What the study file asks for; without `mean` and `std`, on top of the model's settings."""
    chosen = Preprocessing(channels=None)
    if columns.images:
        chosen = _for_images(data, architecture, source, columns)
    elif data.size or data.channels:
        raise InputError(f"`size` and `channels` are for images; {columns.inputs!r} holds numbers.")
    if data.mean is not None and data.std is not None:
        # No image scaled to 0–1 has a mean above 1, so such values are on the scale of bytes.
        unit = 255 if columns.images and max(data.mean) > 1 else 1
        mean, std = (tuple(x / unit for x in given) for given in (data.mean, data.std))
        chosen = replace(chosen, mean=mean, std=std)
    if data.transform is not None:
        transform = Transform(data.transform, load_object(data.transform, folder))
        chosen = replace(chosen, transform=transform)
    elif columns.images and data.mean is None:
        chosen = replace(chosen, guessed=frozenset(["mean"] if data.size else ["mean", "size"]))
    return chosen


def _for_images(
    data: DataTable, architecture: Architecture, source: Source, columns: Columns
) -> Preprocessing:
    chosen = Preprocessing() if data.mean is not None else _published(architecture)
    given = max(len(data.mean or ()), len(data.std or ()))
    channels = data.channels or architecture.channels or (3 if given == 3 else None)
    if channels is None:
        train = source.splits[source.train_split(data.train_split)]
        sample = train.with_format("arrow")[:: max(1, len(train) // 64)][columns.inputs]
        channels = 3 if has_colour(sample.to_pylist()) else 1
    if channels not in (1, 3):
        raise InputError(f"The model takes {channels} channels. Store such inputs as arrays.")
    for name, values in (("mean", data.mean), ("std", data.std)):
        if values is not None and len(values) not in (1, channels):
            raise InputError(
                f"`{name}` has {len(values)} values, but the model takes {channels} channel(s). "
                "Give one value, or one for each channel."
            )
    if channels == 1:
        mean, std = ((sum(values) / len(values),) for values in (chosen.mean, chosen.std))
        chosen = replace(chosen, mean=mean, std=std)
    if data.size is not None:
        size = (data.size, data.size) if isinstance(data.size, int) else data.size
        if data.resize is not None and data.resize < max(size):
            raise InputError(f"`resize` is {data.resize}, less than the `size` cropped from it.")
        chosen = replace(
            chosen,
            resize=data.resize or size,
            crop=size if data.resize else None,
            published_geometry=False,
        )
    interpolation = data.interpolation or chosen.interpolation
    return replace(chosen, channels=channels, interpolation=interpolation, exif=data.exif)


def _published(architecture: Architecture) -> Preprocessing:
    if architecture.kind == "timm":
        require_timm_model(architecture.name)
        return timm_preprocessing(architecture.name, architecture.args)
    if architecture.kind == "hf":
        return hub_preprocessing(
            architecture.name, architecture.args.get("image_size"), architecture.revision
        )
    return Preprocessing()
