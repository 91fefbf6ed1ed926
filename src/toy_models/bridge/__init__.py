"""The whole pipeline on toy networks, beside the truth.

toy = bridge.planted()
bridge.score(toy, cl_interp.run(toy.study, "out")).recovered
"""

from toy_models.bridge.planting import planted
from toy_models.bridge.scoring import Score, score
from toy_models.bridge.toy import Toy
from toy_models.bridge.trained_toy import trained

__all__ = ["Score", "Toy", "planted", "score", "trained"]
