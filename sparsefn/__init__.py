"""Pruning and quantization for PyTorch as pure functions over parameters and explicit state."""

from sparsefn.core import formats, schedules
from sparsefn.core.compressed import Compressed, apply, dense
from sparsefn.core.finalize import finalize
from sparsefn.core.layers import weights
from sparsefn.core.layout import Layout
from sparsefn.core.modules import buffers, call, load_into, params
from sparsefn.core.selectors import Weights
from sparsefn.core.transform import Transform, apply_updates, chain
from sparsefn.oneshot.compress import oneshot
from sparsefn.optim.clipping import clip_by_global_norm, global_norm
from sparsefn.optim.rules import adamw, sgd
from sparsefn.pruning import budgets, patterns, ramps, scores
from sparsefn.pruning.prune import prune, sparsity
from sparsefn.quantization.quantize import quantize
from sparsefn.storage.files import load, save
from sparsefn.training.step import Step, make_step

__all__ = [
    "Compressed",
    "Layout",
    "Step",
    "Transform",
    "Weights",
    "adamw",
    "apply",
    "apply_updates",
    "budgets",
    "buffers",
    "call",
    "chain",
    "clip_by_global_norm",
    "dense",
    "finalize",
    "formats",
    "global_norm",
    "load",
    "load_into",
    "make_step",
    "oneshot",
    "params",
    "patterns",
    "prune",
    "quantize",
    "ramps",
    "save",
    "schedules",
    "scores",
    "sgd",
    "sparsity",
    "weights",
]
