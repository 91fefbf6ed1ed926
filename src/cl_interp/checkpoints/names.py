"""What can be told from the names of tensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_HEAD_WORDS = re.compile(
    r"head|classif|logit|linear|(?<![a-z])(fcs?|cls|out|output|readout)(?![a-z])"
)
_COPY_WORDS = re.compile(
    r"(?<![a-z])(old|prev|teacher|aux|frozen|original|fisher|snapshot"
    r"|(ema|fe|ref|past|best|copy|optimizer|importance)(?![a-z]))"
)


def without_wrappers(names: Collection[str]) -> dict[str, str]:
    """Each name with the parts that wrappers add taken out, mapped to the name as it was."""
    plain = {x: ".".join(part for part in x.split(".") if part not in _WRAPPERS) for x in names}
    uses = Counter(plain.values())
    return {short if uses[short] == 1 else name: name for name, short in plain.items()}


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Every way to cut a name after a dot, and before its start."""
    for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:start], name[start:]


def count_prefixes(wanted: Collection[str], saved: Iterable[str]) -> Counter[str]:
    """For each prefix, how many of the `wanted` names are saved under it."""
    return Counter(prefix for name in saved for prefix, rest in splits(name) if rest in wanted)


def under(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names begin with `prefix`, without it."""
    return {name[len(prefix) :]: x for name, x in entries.items() if name.startswith(prefix)}


def parent(name: str) -> str:
    """The path of the module that holds `name`."""
    return name.rpartition(".")[0]


def sounds_like_head(path: str) -> bool:
    """Whether a layer is named as classifiers are."""
    return bool(_HEAD_WORDS.search(path.lower()))


def is_head_or_copy(name: str) -> bool:
    """Whether a tensor is named as a part of a head or of a copy. A layer named `fc1` inside a
    numbered block is no head."""
    return sounds_like_head(outside_blocks(name)) or sounds_like_copy(name)


def outside_blocks(name: str) -> str:
    """A name as far as its first numbered part."""
    return re.split(r"(?:^|\.)\d+\.", name)[0]


def sounds_like_copy(path: str) -> bool:
    """Whether a path is named as teachers, averages and layers used only in training are."""
    return bool(_COPY_WORDS.search(path.lower()))


def is_matched(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell pattern matches a tensor or a module that holds it, under any prefix."""
    ends = [rest for _, rest in splits(name)]
    return any(fnmatchcase(x, p) or fnmatchcase(x, f"{p}.*") for p in patterns for x in ends)


def grouped_names(names: Iterable[str], apart_from: Iterable[str] = (), limit: int = 8) -> str:
    """The names, gathered under the shortest prefixes that no name of `apart_from` has."""
    shared = {"", *(prefix for name in apart_from for prefix, _ in splits(name))}
    groups = defaultdict(list)
    for name in names:
        groups[next((p for p, _ in splits(name) if p not in shared), name)].append(name)
    shown = [f"{p}* ({len(g)})" if len(g) > 1 else f"{g[0]:.80}" for p, g in groups.items()]
    return listing(shown, limit)


def listing(names: Collection[str], limit: int = 5) -> str:
    """The first few names, and how many follow."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(list(names)[:limit]) + more
