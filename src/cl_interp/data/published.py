"""The test-time preprocessing that timm and Hugging Face publish with their models."""

import math
from dataclasses import replace
from typing import Any

from PIL import Image

from cl_interp.data.preprocessing import Preprocessing
from cl_interp.errors import InputError

_REMEDY = "Give `mean`, `std` and `size` under [data]."


def timm_preprocessing(name: str, size: Any) -> Preprocessing:
    """timm's settings. A model built for a `size` of its own gets whole images of that size."""
    config = _timm_config(name)
    _, height, width = config["input_size"]
    scaled = tuple(math.floor(side / config.get("crop_pct", 0.875)) for side in (height, width))
    keeps_shape = height == width and config.get("crop_mode") != "squash"
    published = Preprocessing(
        resize=scaled[0] if keeps_shape else (scaled[0], scaled[1]),
        interpolation=config.get("interpolation", "bicubic"),
        crop=(height, width),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        origin=f"timm's {name}",
    )
    return _sized(published, size)


def _timm_config(name: str) -> dict[str, Any]:
    import timm.models

    try:
        if name.startswith(("hf-hub:", "hf_hub:")):
            return timm.models.load_model_config_from_hf(name.partition(":")[2])[0]
        config = timm.models.get_pretrained_cfg(name)
    except Exception as error:
        raise InputError(f"timm has no settings for {name!r} ({error}). {_REMEDY}") from error
    if config is None:
        raise InputError(f"timm publishes no preprocessing for {name!r}. {_REMEDY}")
    return config.to_dict()


def hub_preprocessing(name: str, size: Any) -> Preprocessing:
    """The settings of a Hugging Face model's image processor."""
    try:
        from transformers import AutoImageProcessor

        config = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    except Exception as error:
        raise InputError(f"{name} has no image processor ({error!s:.200}). {_REMEDY}") from error
    resize = _sides(config["size"]) if config.get("do_resize") else None
    crop = _sides(config["crop_size"]) if config.get("do_center_crop") else None
    if isinstance(resize, int) and config.get("crop_pct"):
        # ConvNeXt's processor, which ResNets share, crops below 384 pixels and squashes above.
        square = (resize, resize)
        resize, crop = (
            (int(resize / config["crop_pct"]), square) if resize < 384 else (square, None)
        )
    if (
        config.get("rescale_offset")
        or config.get("include_top")
        or config.get("do_flip_channel_order")
    ):
        raise InputError(f"The image processor of {name} needs a `transform`. {_REMEDY}")
    unit = 255 * (config["rescale_factor"] if config.get("do_rescale") else 1)
    normalised = config.get("do_normalize")
    mean, std = (config["image_mean"], config["image_std"]) if normalised else (0, 1)
    published = Preprocessing(
        resize=resize,
        interpolation=Image.Resampling(config.get("resample", 2)).name.lower(),
        crop=(crop, crop) if isinstance(crop, int) else crop,
        crop_rounds_down=True,
        mean=_per_channel(mean, unit),
        std=_per_channel(std, unit),
        origin=f"the image processor of {name}",
    )
    return _sized(published, size)


def _sides(size: dict[str, int]) -> int | tuple[int, int]:
    return size.get("shortest_edge") or (size["height"], size["width"])


def _per_channel(values: Any, unit: float) -> tuple[float, ...]:
    return tuple(x / unit for x in (values if isinstance(values, list | tuple) else [values]))


def _sized(published: Preprocessing, size: Any) -> Preprocessing:
    sides = tuple(size) if isinstance(size, list) else (size, size)
    if size is None or sides == (published.crop or published.resize):
        return published
    return replace(published, resize=(sides[0], sides[1]), crop=None)
