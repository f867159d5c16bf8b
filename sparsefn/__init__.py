"""Pruning and quantization for PyTorch as pure functions over parameters and explicit state."""

import importlib
from typing import TYPE_CHECKING, Any

from sparsefn import formats
from sparsefn.base import schedules
from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, selected
from sparsefn.base.table import Table
from sparsefn.bridges.attach import attach
from sparsefn.catalogue import available
from sparsefn.core.finalize import finalize
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, apply_updates, chain
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models.runner import apply, call
from sparsefn.models.state import buffers, load_into, params
from sparsefn.models.weights import weights
from sparsefn.models.without_weights import without_weights
from sparsefn.oneshot.from_checkpoint import oneshot_checkpoint
from sparsefn.oneshot.keeping import keep_compression
from sparsefn.oneshot.run import oneshot
from sparsefn.optim.averaging import average, averaged
from sparsefn.optim.clipping import clip_by_global_norm, clip_by_unit_norm, normalize_gradients
from sparsefn.optim.edits import assign, freeze, rewind
from sparsefn.optim.gates import accumulate, scale_loss, skip_nonfinite
from sparsefn.optim.metrics import metrics
from sparsefn.optim.powerpropagation import powerpropagation
from sparsefn.optim.routing import by_leaf, during, offload
from sparsefn.optim.rules import adam, adamw, sgd
from sparsefn.optim.torchopt import from_torchopt
from sparsefn.pruning import budgets, patterns, ramps, scores
from sparsefn.pruning.activations.penalty import activation_penalty
from sparsefn.pruning.activations.prune import prune_activations
from sparsefn.pruning.activations.threshold import threshold_activations
from sparsefn.pruning.depth import drop_layers, drop_skipped, skip_layers
from sparsefn.pruning.fixed import keep_mask, keep_zeros
from sparsefn.pruning.lasso import group_lasso
from sparsefn.pruning.measuring import sparsity
from sparsefn.pruning.methods import acdc, rigl, sparse_evolution, straight_through
from sparsefn.pruning.prune import prune
from sparsefn.pruning.target import MaskTarget
from sparsefn.pruning.top_kast import top_kast
from sparsefn.quantization import scales
from sparsefn.quantization.folding import fold_batch_norm
from sparsefn.quantization.lora import lora
from sparsefn.quantization.quantize import quantize, quantize_activations
from sparsefn.quantization.target import GridTarget
from sparsefn.shrinking.channels import channels
from sparsefn.shrinking.shrink import shrink
from sparsefn.solving import solvers
from sparsefn.storage.files import load, save
from sparsefn.storage.models import load_model
from sparsefn.training import losses
from sparsefn.training.distilling import distill
from sparsefn.training.step import Step, make_step

if TYPE_CHECKING:
    from sparsefn import analysis, distributed, export, recipes
    from sparsefn.reporting.page import report
    from sparsefn.slimming.recovery import recover
    from sparsefn.slimming.slim import slim
    from sparsefn.tuning.search import tune
else:

    def __getattr__(name: str) -> Any:
        """What training does not need is imported on first use."""
        homes = {"report": "reporting.page", "tune": "tuning.search"}
        homes |= {"recover": "slimming.recovery", "slim": "slimming.slim"}
        if home := homes.get(name):
            return getattr(importlib.import_module(f"sparsefn.{home}"), name)
        if name in __all__:
            return importlib.import_module(f"sparsefn.{name}")
        raise AttributeError(f"module 'sparsefn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Activation",
    "Compressed",
    "GridTarget",
    "Layout",
    "MaskTarget",
    "Step",
    "Table",
    "Traits",
    "Transform",
    "Weights",
    "accumulate",
    "acdc",
    "activation_penalty",
    "adam",
    "adamw",
    "analysis",
    "apply",
    "apply_updates",
    "assign",
    "attach",
    "available",
    "average",
    "averaged",
    "budgets",
    "buffers",
    "by_leaf",
    "call",
    "chain",
    "channels",
    "clip_by_global_norm",
    "clip_by_unit_norm",
    "dense",
    "distill",
    "distributed",
    "drop_layers",
    "drop_skipped",
    "during",
    "export",
    "finalize",
    "fold_batch_norm",
    "formats",
    "freeze",
    "from_torchopt",
    "group_lasso",
    "keep_compression",
    "keep_mask",
    "keep_zeros",
    "load",
    "load_into",
    "load_model",
    "lora",
    "losses",
    "make_step",
    "metrics",
    "normalize_gradients",
    "offload",
    "oneshot",
    "oneshot_checkpoint",
    "params",
    "patterns",
    "powerpropagation",
    "prune",
    "prune_activations",
    "quantize",
    "quantize_activations",
    "ramps",
    "recipes",
    "recover",
    "report",
    "rewind",
    "rigl",
    "save",
    "scale_loss",
    "scales",
    "schedules",
    "scores",
    "selected",
    "sgd",
    "shrink",
    "skip_layers",
    "skip_nonfinite",
    "slim",
    "solvers",
    "sparse_evolution",
    "sparsity",
    "straight_through",
    "threshold_activations",
    "top_kast",
    "tune",
    "weights",
    "without_weights",
]
