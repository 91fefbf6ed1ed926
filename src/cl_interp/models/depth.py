"""The sites of a depth profile: each block of a ViT, or each stage of a ResNet."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from cl_interp.errors import InputError
from cl_interp.models.model import Model
from cl_interp.models.text_names import blocks_of, reads_text

DEPTH = "depth"


def depth_sites(model: Model) -> list[str]:
    """The longest series of numbered sibling modules, at the shallowest level that has one, whose
    last member cuts the network. Earlier ones may be bypassed, as by prompts that a first pass
    chose. Of branches that stand side by side none cuts it, and the last is taken."""
    if reads_text(model.model) and (blocks := blocks_of(model.model)):
        return [f"blocks.{number}.hook_resid_post" for number in range(len(blocks))]
    over_images: list[list[str]] = []
    for sites in _series(model):
        with suppress(InputError):  # Layers inside a window of tokens have no axis of images.
            cuts = model.readout(sites[-1]) is not None
            if cuts and all(map(model.axes, sites)):
                return sites
            if not over_images and all(model.axes(site).grid for site in sites):
                over_images.append(sites)
    if over_images:
        return over_images[0]
    raise InputError('No series of blocks was found for the site "depth". List the sites by name.')


def is_block(model: Model, site: str) -> bool:
    """Whether a module's path names more than a single layer."""
    return next(model.model.get_submodule(site.partition("#")[0]).children(), None) is not None


def _series(model: Model) -> Iterator[list[str]]:
    """Each series in the order to try it. A module that runs twice is in one for each call."""
    series: dict[tuple[str, str], list[str]] = {}
    for site in model.shapes:
        if numbered := re.fullmatch(r"([\w.]*?)\d+(#\d+)?", site):
            series.setdefault((numbered[1], numbered[2] or ""), []).append(site)

    def level(name: tuple[str, str]) -> tuple[int, int, int]:
        return name[0].rstrip(".").count("."), -len(series[name]), -list(series).index(name)

    # Series of whole blocks come before series of single layers.
    for keep in (partial(is_block, model), lambda site: site not in model.head_paths):
        for name in sorted(series, key=level):
            if len(sites := [site for site in series[name] if keep(site)]) > 1:
                yield sites
