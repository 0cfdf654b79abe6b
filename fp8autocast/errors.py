"""The errors and the warning that this package raises, and its logger."""

import logging

log = logging.getLogger("fp8autocast")


class FP8Error(Exception):
    """The base of every error below."""


class RecipeError(FP8Error, ValueError):
    """A recipe or a block was given a value that it cannot take."""


class ConversionError(FP8Error, ValueError):
    """A model cannot be converted as asked. It is unchanged."""


class InputError(FP8Error, ValueError):
    """A tensor has a shape, type or device that the layer cannot take."""


class MetaError(FP8Error, ValueError):
    """Scaling state is damaged or belongs to another model. Nothing was loaded."""


class StateError(FP8Error, RuntimeError):
    """The call would give a wrong result in the present state."""


class HardwareError(FP8Error, RuntimeError):
    """The device cannot run FP8."""


class FP8Warning(UserWarning):
    """The call went ahead, but more slowly or in another way than the caller may expect."""
