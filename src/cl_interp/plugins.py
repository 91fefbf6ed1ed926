"""The user's own code that a study file names: "file.py:name" or "package.module:name"."""

import importlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cl_interp.errors import InputError, suggest
from cl_interp.memory import is_out_of_memory

_STDLIB = sysconfig.get_path("stdlib")


def load_object(reference: str, relative_to: Path) -> Any:
    """The object that `reference` names, from the files as they are now on disk."""
    with imported(reference, relative_to) as found:
        return found


@contextmanager
def imported(reference: str, relative_to: Path) -> Iterator[Any]:
    """As `load_object`. Within the block, the object's code can go on importing its siblings."""
    where, name = _split(reference)
    file, by_path = source_file(reference, relative_to), where.endswith(".py")
    if by_path:
        folders = [_package_root(file), file.parent, relative_to]
    elif file.is_absolute() and not file.is_relative_to(_STDLIB) and "-packages" not in str(file):
        # A module that is installed for editing is read afresh too.
        folders = [relative_to, file.parents[where.count(".") + (file.stem == "__init__")]]
    else:
        folders = [relative_to]
    with _importing_from(folders):
        with error_context(f"Importing {where}"):
            module = _run(file) if by_path else importlib.import_module(where)
        try:
            found = reduce(getattr, name.split("."), module)
        except AttributeError:
            public = [known for known in vars(module) if not known.startswith("_")]
            raise InputError(f"{where} has no {name!r}. {suggest(name, public)}") from None
        yield found


def source_file(reference: str, relative_to: Path) -> Path:
    """The file that defines what `reference` names. The file itself is not run."""
    where, _ = _split(reference)
    if where.endswith(".py"):
        file = relative_to / Path(where.replace("\\", "/")).expanduser()
        if not file.is_file():
            raise InputError(f"There is no file {file}. Paths are relative to the study file.")
        return file.absolute()
    with _importing_from([relative_to]), error_context(f"Importing {where}"):
        spec = importlib.util.find_spec(where)
    if spec is None or spec.origin is None:
        raise InputError(f'There is no module {where!r}. Install it, or write "file.py:name".')
    return Path(spec.origin)


@contextmanager
def error_context(action: str) -> Iterator[None]:
    """Turn a failure of code that is not ours into an `InputError` that says where it arose."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename in _Uncached.files]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{action} failed{place}: {type(error).__name__}: {error}") from error


def _split(reference: str) -> tuple[str, str]:
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f'{reference!r} is not of the form "file.py:name" or "module:name".')
    return where, name


def _package_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def _run(file: Path) -> ModuleType:
    inside = file.relative_to(_package_root(file)).with_suffix("").parts
    if len(inside) > 1:
        return importlib.import_module(".".join(part for part in inside if part != "__init__"))
    name = f"cl_interp_plugin_{file.stem}"
    loader: Any = _Uncached(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Uncached(SourceFileLoader):
    """Ignores bytecode, which misses an edit that keeps a file's size within one second."""

    files: set[str] = set()  # noqa: RUF012

    def get_code(self, fullname: str) -> CodeType:
        self.files.add(self.path)
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    """Loads without bytecode every package found outside the interpreter's usual search path."""

    def __init__(self, usual: Sequence[str]) -> None:
        self.usual = usual

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in _NEVER_SHADOWED or (path is not None and top not in _own):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        if path is None:
            if not PathFinder.find_spec(name, [x for x in sys.path if x not in self.usual]):
                return None
            # A plain folder, such as one of data, does not hide a library of the same name.
            if spec.origin is not None and not self._is_own(spec):
                return None
            _own.add(name)
        if spec.origin is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Uncached(name, spec.origin)
        return spec

    def _is_own(self, spec: ModuleSpec) -> bool:
        depth = 0 if spec.submodule_search_locations is None else 1
        return str(Path(spec.origin or "").parents[depth]) not in self.usual


_NEVER_SHADOWED = sys.stdlib_module_names | {
    "__main__",
    "cl_interp",
    "crosscoders",
    "torch",
    "torchvision",
}
_own: set[str] = set()
"""The top-level modules that the latest plugin imported from beside itself."""


@contextmanager
def _importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """Import as a script in these folders would: a framework's `datasets` package is its own."""
    _take_modules(_own)
    _own.clear()
    importlib.invalidate_caches()
    before = list(sys.path)
    paths = [str(folder.absolute()) for folder in folders]
    beside = {module.name for module in pkgutil.iter_modules(paths)} - _NEVER_SHADOWED
    hidden = _take_modules(beside)
    finder = _Finder([entry for entry in before if entry not in paths])
    sys.path[:0] = paths
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        sys.path[:] = before
        # The plugin's modules stay, for `inspect` and `pickle`, unless they would hide others.
        displaced = {n for n in _own if n in hidden or PathFinder.find_spec(n) is not None}
        _take_modules(displaced)
        _own.difference_update(displaced)
        sys.modules.update(hidden)


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
