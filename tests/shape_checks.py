"""Checks jaxtyping's shapes at run time, in every module of ours that the tests import.

jaxtyping's own import hook does not run on Python 3.15. It also checks functions that have no
shapes, which doubles the suite's time for what mypy covers.
"""

import inspect
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import beartype
from jaxtyping import jaxtyped

PACKAGES = ("cl_interp", "crosscoders", "toy_models", "case_studies")
INNER_LOOP = ("crosscoders.steps", "crosscoders.fit", "crosscoders.selection")
"""Checks would triple its time."""


def check_members(owner, module):
    for name, member in list(vars(owner).items()):
        if getattr(member, "__module__", None) != module:
            continue
        if inspect.isclass(member):
            check_members(member, module)
        elif inspect.isfunction(inspect.unwrap(member)) and has_shapes(member):
            setattr(owner, name, jaxtyped(member, typechecker=beartype))


def has_shapes(function):
    return "jaxtyping." in str(inspect.get_annotations(inspect.unwrap(function)))


class CheckingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        check_members(module, module.__name__)


class CheckingFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.partition(".")[0] not in PACKAGES or name.startswith(INNER_LOOP):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = CheckingLoader(name, spec.origin)
        return spec


def install():
    sys.meta_path.insert(0, CheckingFinder)
