"""FP8 training and inference for PyTorch, with guarded delayed scaling."""

from . import _legacy_pickles  # noqa: F401  (lets pickle find what earlier releases wrote)
from .autocast import autocast, fp8_autocast  # the class takes its module's place as an attribute
from .calibration import calibrate, rank_sensitivity, round_weights
from .checkpoints import export, export_tensors, load
from .checkpoints.layout import CheckpointError
from .conversion.convert import convert, set_recipe
from .conversion.summary import summary
from .diagnostics import health
from .distributed import precompute_fp8_scales_for_fsdp, sync_meta
from .errors import ConversionError, FP8Error, FP8Warning, HardwareError, InputError, MetaError, RecipeError, StateError
from .formats import Format
from .frames import FP8State, get_global_fp8_state
from .functional.loss import linear_cross_entropy, token_log_probs
from .fusions.modules import MLP, NormLinear
from .hardware import is_fp8_available
from .inference import quantize_model_fp8
from .inference.plan import CalibrationError
from .integrations import always_fp8
from .kernels.flops import PRODUCT_OPS
from .nn.grouped import GroupedLinear
from .nn.linear import Linear
from .profiler import profile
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
from .runner.callables import make_graphed_callables
from .saving import load_meta, save_meta
from .scaling.meta import FP8TensorMeta, amax_and_scale_update
from .tensor import Float8Tensor

__version__ = "0.3.0"

__all__ = [
    "MLP",
    "PRODUCT_OPS",
    "BlockwiseScaling",
    "CalibrationError",
    "CheckpointError",
    "ConversionError",
    "DelayedScaling",
    "FP8Error",
    "FP8State",
    "FP8TensorMeta",
    "FP8Warning",
    "Float8Tensor",
    "Format",
    "GroupedLinear",
    "HardwareError",
    "InputError",
    "Linear",
    "MXFP8Scaling",
    "MetaError",
    "MixedRecipe",
    "NormLinear",
    "Recipe",
    "RecipeError",
    "RowwiseScaling",
    "StateError",
    "TensorwiseScaling",
    "always_fp8",
    "amax_and_scale_update",
    "autocast",
    "calibrate",
    "convert",
    "export",
    "export_tensors",
    "fp8_autocast",
    "get_global_fp8_state",
    "health",
    "is_fp8_available",
    "linear_cross_entropy",
    "load",
    "load_meta",
    "make_graphed_callables",
    "precompute_fp8_scales_for_fsdp",
    "profile",
    "quantize_model_fp8",
    "rank_sensitivity",
    "recipe_from_name",
    "round_weights",
    "save_meta",
    "set_recipe",
    "summary",
    "sync_meta",
    "token_log_probs",
]
