"""The pages' script, joined from its modules so that a page stays one file."""

import re
from functools import cache
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


@cache
def bundled(entry: str) -> str:
    """A module of `script/` after all that it imports. They share one scope, so no two may declare
    the same name."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            text = (files("cl_interp.report") / "script" / name).read_text("utf-8")
            for imported in _IMPORT.findall(text):
                add(imported)
            sources[name] = re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.MULTILINE)

    add(entry)
    return "".join(sources.values())
