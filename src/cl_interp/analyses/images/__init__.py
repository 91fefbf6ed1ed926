"""Every analysis's view of each test image, and how well each tells which were forgotten."""

from cl_interp.analyses.analysis import BuiltIn, section_of
from cl_interp.analyses.images.ranking import Auc, auc
from cl_interp.analyses.images.tables import compute

__all__ = ["ANALYSIS", "Auc", "auc"]

ANALYSIS = BuiltIn(
    "images", compute, section_of(__name__), reads=("features", "probes", "ftle", "ntk")
)
