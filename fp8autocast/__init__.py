"""FP8 training and inference for PyTorch, with guarded delayed scaling."""

from .autocast import fp8_autocast
from .conversion.convert import convert, set_recipe
from .conversion.summary import summary
from .errors import ConversionError, FP8Error, FP8Warning, HardwareError, InputError, MetaError, RecipeError, StateError
from .formats import Format
from .hardware import is_fp8_available
from .kernels.ops import PRODUCT_OPS
from .nn.linear import Linear
from .nn.modules import MLP, NormLinear
from .recipe import (
    BlockwiseScaling,
    DelayedScaling,
    MixedRecipe,
    MXFP8Scaling,
    Recipe,
    RowwiseScaling,
    TensorwiseScaling,
    recipe_from_name,
)
from .saving import load_meta, save_meta
from .scaling.meta import FP8TensorMeta, amax_and_scale_update
from .state import FP8State, get_global_fp8_state

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    import importlib

    homes = {
        "Float8Tensor": "tensor",
        "sync_meta": "distributed",
        "precompute_fp8_scales_for_fsdp": "distributed",
        "make_graphed_callables": "graphs",
        "calibrate": "calibration",
        "rank_sensitivity": "calibration",
        "export": "checkpoints",
        "load": "checkpoints",
        "quantize_model_fp8": "inference",
        "health": "diagnostics",
        "always_fp8": "integrations",
        "profile": "profiler",
    }
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{homes[name]}", __name__), name)
