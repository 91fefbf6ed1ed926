"""The sites of a depth profile: each block of a ViT, or each stage of a ResNet."""

import re
from contextlib import suppress

from cl_interp.errors import InputError
from cl_interp.models.model import Model

DEPTH = "depth"


def depth_sites(model: Model) -> list[str]:
    """The longest series of numbered sibling modules, at the shallowest level that has one, whose
    members each cut the network."""
    series: dict[str, list[str]] = {}
    for site in model.shapes:
        if numbered := re.fullmatch(r"([\w.]*?)\d+", site):
            series.setdefault(numbered[1], []).append(site)

    def level(stem: str) -> tuple[int, int]:
        return stem.rstrip(".").count("."), -len(series[stem])

    def is_block(site: str) -> bool:
        return next(model.model.get_submodule(site).children(), None) is not None

    # Series of whole blocks come before series of single layers.
    for keep in (is_block, lambda site: site not in model.head_paths):
        for stem in sorted(series, key=level):
            sites = [site for site in series[stem] if keep(site)]
            with suppress(InputError):  # Layers inside a window of tokens have no axis of images.
                if len(sites) > 1 and all(model.readout(site) for site in sites):
                    return sites
    raise InputError('No series of blocks was found for the site "depth". List the sites by name.')
