"""The test-time preprocessing that timm and Hugging Face publish with their models. It is the
libraries' own code that runs."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

from PIL import Image
from torch import Tensor

from cl_interp.data.preprocessing import Preprocessing, Published
from cl_interp.errors import InputError

_REMEDY = "Give `mean`, `std` and `size` under [data]."
_SHOWN = ("size", "crop_size", "crop_pct")


class TimmTransform(Published):
    """`timm.data.create_transform`, for a model's data configuration."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.config, self.origin = config, f"timm's transform for {name}"
        self.size, self.interpolation = tuple(config["input_size"][1:]), config["interpolation"]
        self.mean, self.std = tuple(config["mean"]), tuple(config["std"])
        self.geometry = f"size {self.size[0]}×{self.size[1]}, crop_pct {config['crop_pct']}"

    def __call__(self, image: Image.Image, resize: bool, interpolation: str) -> Tensor:
        """The model's input."""
        from timm.data import create_transform

        config = self.config | {"interpolation": interpolation}
        if not resize:
            config |= {"input_size": image.size[::-1], "crop_pct": 1.0, "crop_mode": "squash"}
        return create_transform(**config)(image)

    def key_parts(self) -> Any:
        """All that its output depends on."""
        return self.config, version("timm")


class ImageProcessor(Published):
    """A transformers image processor."""

    def __init__(self, name: str, processor: Any) -> None:
        self.processor, self.origin = processor, f"the image processor of {name}"
        self.config = config = processor.to_dict()
        self.interpolation = Image.Resampling(config.get("resample", 2)).name.lower()
        self.geometry = ", ".join(f"{x} {_in_words(config[x])}" for x in _SHOWN if config.get(x))
        # What it makes of black and of white gives its normalisation, however that is written.
        plain = [Image.new("RGB", (1024, 1024), colour) for colour in ("black", "white")]
        black, white = (self(image, True, self.interpolation) for image in plain)
        height, width = self.size = tuple(black.shape[1:])
        low, high = (x[:, height // 2, width // 2] for x in (black, white))
        self.mean, self.std = (
            tuple((-low / (high - low)).tolist()),
            tuple((1 / (high - low)).tolist()),
        )

    def __call__(self, image: Image.Image, resize: bool, interpolation: str) -> Tensor:
        """The model's input."""
        options: dict[str, Any] = {}
        if interpolation != self.interpolation:
            options["resample"] = Image.Resampling[interpolation.upper()]
        if not resize:
            options |= {
                step: False for step in ("do_resize", "do_center_crop") if step in self.config
            }
        return self.processor(image, return_tensors="pt", **options)["pixel_values"][0]

    def key_parts(self) -> Any:
        """All that its output depends on."""
        return self.config, type(self.processor), version("transformers")


def timm_preprocessing(name: str, args: dict[str, Any]) -> Preprocessing:
    """timm's transform. A model whose `args` give it a size of its own gets whole images of that
    size."""
    import timm.data
    import timm.models

    try:
        if name.startswith(("hf-hub:", "hf_hub:")):
            config = timm.models.load_model_config_from_hf(name.partition(":")[2])[0]
        elif name.startswith("local-dir:"):
            config = timm.models._hub.load_model_config_from_path(name.partition(":")[2])[0]
        else:
            config = (found := timm.models.get_pretrained_cfg(name)) and found.to_dict()
    except Exception as error:
        raise InputError(f"timm has no settings for {name!r} ({error}). {_REMEDY}") from error
    if config is None:
        raise InputError(f"timm publishes no preprocessing for {name!r}. {_REMEDY}")
    config = timm.data.resolve_data_config(
        pretrained_cfg=config | args.get("pretrained_cfg_overlay", {})
    )
    return _steps(TimmTransform(name, config), args.get("img_size"))


def hub_preprocessing(name: str, size: Any, revision: str | None) -> Preprocessing:
    """A Hugging Face model's image processor. A model built for a `size` of its own gets whole
    images of that size."""
    try:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, revision=revision
        )
    except Exception as error:
        raise InputError(f"{name} has no image processor ({error!s:.200}). {_REMEDY}") from error
    if config := getattr(processor, "data_config", None):  # a timm model, saved by transformers
        return _steps(TimmTransform(name, config), size)
    return _steps(ImageProcessor(name, processor), size)


def _in_words(setting: Any) -> str:
    """A processor's size as `224×224` or `shortest_edge 256`."""
    if not isinstance(setting, dict):
        return str(setting)
    if "height" in setting:
        return f"{setting['height']}×{setting['width']}"
    return " ".join(f"{name} {value}" for name, value in setting.items())


def _steps(published: Published, size: Any) -> Preprocessing:
    steps = Preprocessing(
        published=published,
        published_geometry=True,
        interpolation=published.interpolation,
        mean=published.mean,
        std=published.std,
    )
    height, width = size if isinstance(size, list) else (size, size)
    if size is None or (height, width) == published.size:
        return steps
    return replace(steps, published_geometry=False, resize=(height, width))
