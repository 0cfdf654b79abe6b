"""Running a model on sample data: for static scales, better rounding, and the layers that FP8 harms most."""

from .rounding import round_weights
from .run import calibrate
from .sensitivity import rank_sensitivity

__all__ = ["calibrate", "rank_sensitivity", "round_weights"]
