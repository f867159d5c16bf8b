"""Looking at a model, and at what compression would do or has done to it. Results are `sf.Table`s."""

from sparsefn.analysis.activations import activations
from sparsefn.analysis.capturing import capture, compare, set_weight
from sparsefn.analysis.checkpoints import checkpoint
from sparsefn.analysis.curvature import hessian_traces
from sparsefn.analysis.learning_rates import learning_rates
from sparsefn.analysis.sensitivity import pruning_estimate, pruning_loss, quantization_error
from sparsefn.analysis.sizes import layers, zeros

__all__ = [
    "activations",
    "capture",
    "checkpoint",
    "compare",
    "hessian_traces",
    "layers",
    "learning_rates",
    "pruning_estimate",
    "pruning_loss",
    "quantization_error",
    "set_weight",
    "zeros",
]
