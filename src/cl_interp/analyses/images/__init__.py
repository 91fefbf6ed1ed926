"""Every analysis's view of each test image, and how well each tells which were forgotten."""

from cl_interp.analyses.analysis import Analysis
from cl_interp.analyses.images.ranking import Auc, auc
from cl_interp.analyses.images.section import draw
from cl_interp.analyses.images.tables import compute

__all__ = ["ANALYSIS", "Auc", "auc"]

ANALYSIS = Analysis("images", compute, draw, reads=("features", "probes", "ftle", "ntk"))
