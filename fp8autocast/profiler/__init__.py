"""Times a module in bf16 and FP8, kernel by kernel."""

from .options import ProfileError
from .results import Profile
from .run import profile

__all__ = ["Profile", "ProfileError", "profile"]
