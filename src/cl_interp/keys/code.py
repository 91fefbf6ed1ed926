"""What stands for a function, a class or a module in a key."""

import ast
import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from importlib.machinery import PathFinder
from itertools import pairwise
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_OUR_PACKAGES = ("cl_interp", "crosscoders")
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "write"}
_SPECIAL_METHODS = {"__init__", "__post_init__", "__call__", "__getitem__", "__len__", "__iter__"}


@cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed library."""
    return "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))


def function_parts(function: FunctionType | BuiltinFunctionType) -> list[Any]:
    """Its instructions, its defaults and the variables that it closes over. A user's function also
    has the global values and functions that it names. Variables that it writes to, such as a log,
    are results and not inputs."""
    if isinstance(function, BuiltinFunctionType):  # Compiled, so its address is all there is.
        owner = function.__self__
        return [
            function.__module__,
            function.__qualname__,
            None if inspect.ismodule(owner) else owner,
        ]
    function = inspect.unwrap(function, stop=_is_users_function)
    if not isinstance(function, FunctionType):
        return [function]
    code = function.__code__
    written, named = _written_names(code), _names(code)
    variables = {}
    if _is_users_function(function) and not _is_ours(function):
        variables = {
            name: function.__globals__[name] for name in named & function.__globals__.keys()
        }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    read = {
        name: _attributes(value, named) if inspect.ismodule(value) else value
        for name, value in variables.items()
        if name not in written and not name.startswith("__")
    }
    return [_instructions(code), function.__defaults__, function.__kwdefaults__, read]


def class_parts(kind: type) -> list[Any]:
    """A user's class is its methods, constants and bases. A library's is its place in its file."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if kind.__module__ in sys.stdlib_module_names or is_installed(file) or _is_ours(kind):
        return [kind.__module__, kind.__qualname__, _class_file(file, _is_ours(kind))]
    members = {}
    for name, member in vars(kind).items():
        generated = name == "__init__" and is_dataclass(kind)
        if (name in _SPECIAL_METHODS and not generated) or not name.startswith(("__", "_abc_")):
            members[name] = _function_behind(member)
    return [members, kind.__bases__]


def module_sources(name: str) -> dict[str, str]:
    """A hash of the code of a module, and of each module that it imports at any remove. Installed
    libraries are left out."""
    is_ours = name.partition(".")[0] in _OUR_PACKAGES  # which do not change while they run
    return _our_sources(name) if is_ours else _sources(name)


@cache
def _our_sources(name: str) -> dict[str, str]:
    return _sources(name)


def _sources(name: str) -> dict[str, str]:
    found, waiting = {}, [name]
    while waiting:
        module = waiting.pop()
        if module not in found and (file := _source_file(module)):
            found[module], imports = _parsed(file.read_bytes())
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            waiting += [x for statement in imports for x in _imported(statement, package)]
    return found


def _is_users_function(function: Any) -> bool:
    return inspect.isfunction(function) and not is_installed(function.__code__.co_filename)


def _is_ours(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] in _OUR_PACKAGES


def _attributes(module: ModuleType, names: frozenset[str]) -> dict[str, Any]:
    """What a function may take from one of the user's modules."""
    file = vars(module).get("__file__")
    if not file or is_installed(file) or module.__name__.partition(".")[0] in _OUR_PACKAGES:
        return {}
    return {name: vars(module)[name] for name in names & vars(module).keys()}


def _function_behind(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _instructions(code: CodeType) -> list[Any]:
    """The bytecode, with no line numbers and no docstring."""
    steps = [(x.opname, x.argval) for x in dis.get_instructions(code)]
    return [(name, _instructions(x) if isinstance(x, CodeType) else x) for name, x in steps]


@cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _nested(code) for name in part.co_names)


@cache
def _written_names(code: CodeType) -> frozenset[str]:
    """The outer variables that the code assigns to, or on which it calls `append` or the like."""
    names = set()
    for part in _nested(code):
        for step, following in pairwise(dis.get_instructions(part)):
            mutates = following.opname.startswith("LOAD_") and following.argval in _MUTATORS
            if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
                step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and mutates
            ):
                names.add(step.argval)
    return frozenset(names)


@cache
def _class_file(file: str, ours: bool) -> str | None:
    if not file.endswith(".py"):
        return None
    source = Path(file).read_bytes()
    return _parsed(source)[0] if ours else xxhash.xxh3_128_hexdigest(source)


def _source_file(module: str) -> Path | None:
    """The file of one of our modules or the user's. Nothing is imported to find it."""
    top, *inner = module.split(".")
    origin = getattr(sys.modules.get(top), "__file__", None)
    if top not in sys.modules and (spec := PathFinder.find_spec(top)):
        origin = spec.origin
    if not origin or (is_installed(origin) and top not in _OUR_PACKAGES):
        return None
    stem = Path(origin).parent.joinpath(*inner)
    files = [stem.with_suffix(".py"), stem / "__init__.py"] if inner else [Path(origin)]
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


@cache
def _parsed(source: bytes) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """A hash of a file's syntax tree without its docstrings, and its import statements."""
    tree, imports = ast.parse(source), []
    statements: list[Any] = [tree]
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports.append(statement)
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            inner = getattr(statement, block, [])
            inner[:] = [x for x in inner if not _is_docstring(x)]
            statements += inner
    return xxhash.xxh3_128_hexdigest(ast.unparse(tree).encode()), imports


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imported(statement: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    """The modules that a statement may import."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    parents = (
        package.split(".")[: package.count(".") + 2 - statement.level] if statement.level else []
    )
    source = ".".join(filter(None, [*parents, statement.module]))
    return [source, *(f"{source}.{alias.name}" for alias in statement.names)]
