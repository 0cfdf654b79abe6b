"""Running a model on sample data: for static scales, and to find the layers that FP8 harms most."""

from .run import calibrate
from .sensitivity import rank_sensitivity

__all__ = ["calibrate", "rank_sensitivity"]
