"""Looking at a model, and at what compression would do or has done to it."""

from sparsefn.analysis.capture import capture
from sparsefn.analysis.checkpoints import checkpoint
from sparsefn.analysis.curvature import hessian_traces
from sparsefn.analysis.fusions import fusions
from sparsefn.analysis.layer_errors import compare, set_weight
from sparsefn.analysis.outliers import outliers
from sparsefn.analysis.rates import learning_rates
from sparsefn.analysis.sensitivity import pruning_estimate, pruning_loss, quantization_error
from sparsefn.analysis.sizes import layers, zeros
from sparsefn.analysis.statistics import activations
from sparsefn.analysis.thresholds import find_thresholds
from sparsefn.base.norms import all_finite, global_norm

__all__ = [
    "activations",
    "all_finite",
    "capture",
    "checkpoint",
    "compare",
    "find_thresholds",
    "fusions",
    "global_norm",
    "hessian_traces",
    "layers",
    "learning_rates",
    "outliers",
    "pruning_estimate",
    "pruning_loss",
    "quantization_error",
    "set_weight",
    "zeros",
]
