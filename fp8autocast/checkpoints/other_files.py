"""What lies beside a model's weights: the tokenizer, code, the licence, extra heads, sentence-transformers' modules."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from . import layout

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By their paths in the folder. An engine might take any of them in place of the FP8 weights.
OTHER_FORMS = (
    *("pytorch_model*.bin*", "diffusion_pytorch_model*.bin*", "tf_model*", "flax_model*", "rust_model*", "model.ckpt*"),
    *("*.fp16*", "consolidated*", "params.json", "*.gguf", "*.onnx", "*.onnx_data", "*.tflite"),
    *("onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*"),
)
_TRAINING_STATE = "checkpoint-*/*", "global_step*/*", "optimizer.*", "scheduler.*", "scaler.pt", "rng_state*"
_SHARDS = "", "-[0-9]*-of-[0-9]*"
_REPLACED = (
    *(f"{stem}{shard}.safetensors*" for stem in ("model", "diffusion_pytorch_model") for shard in _SHARDS),
    *("*.safetensors.index.json", layout.CONFIG, layout.MANIFEST, ADAPTER_CONFIG, "adapter_model.*"),
)


def _matches(path: Path, patterns: Collection[str]) -> bool:
    """A pattern without a slash is for the top of the folder only."""
    return any(fnmatch(path.as_posix(), pattern) for pattern in patterns if ("/" in pattern) == (len(path.parts) > 1))


class OtherFiles:
    """Of several folders, a later one's files replace an earlier one's."""

    def __init__(self, folders: Collection[Path], weights: Collection[Path]) -> None:
        self._copied: dict[Path, Path] = {}
        self.left_out: dict[str, None] = {}
        for folder in folders:
            for place, inner, names in os.walk(folder, followlinks=True):
                inner[:] = [entry for entry in inner if not entry.startswith(".") and entry != "__pycache__"]
                for path in (Path(place, name) for name in sorted(names) if not name.startswith(".")):
                    if _matches(relative := path.relative_to(folder), OTHER_FORMS + _TRAINING_STATE):
                        self.left_out[relative.parts[0]] = None
                    elif path.is_file() and path not in weights and not _matches(relative, _REPLACED):
                        self._copied[relative] = path

    def copy_to(self, target: Path) -> None:
        for relative, path in self._copied.items():
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / relative)
