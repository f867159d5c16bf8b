"""Exporting a compressed model as a `torch.export` program."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsefn.base.progress import spinner
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree, map_tensors
from sparsefn.export.example import outputs_on
from sparsefn.export.executorch.layers import FLOAT, Layer, best_kernel, take_layers
from sparsefn.export.executorch.rewriting import Rewriter
from sparsefn.export.integers import only_rounds_finely, to_cpu_float32
from sparsefn.export.layer_table import layer_of, layer_table
from sparsefn.export.ranges import recorded_ranges, widened_ranges
from sparsefn.export.verify import Reference, blamed, with_margin
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import dense
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call, call_of
from sparsefn.models.huggingface import without_cache
from sparsefn.models.sites import activation_hooks
from sparsefn.models.tap import Hook, Tap

_KERNELS = "sparsefn.kernels"
# torch warns of the list in which its recurrent layers keep their weights, and 2.11 of copying a graph.
_OF_TORCH_ITSELF = (r"The tensor attributes? \S*_flat_weights", r"`isinstance\(treespec, LeafSpec")


def program(
    model: nn.Module, small: Tree, example: Any, *, dynamic_shapes: Any = None
) -> torch.export.ExportedProgram:
    """Exports `model` with quantize and dequantize operators that hold the codes of `small`.

    The operators are in the patterns that ExecuTorch's XNNPACK back end runs in integers. All else
    computes in float32. The program is run on `example` and compared with `sf.apply`, and layers that
    would add too much error stay in float. ExecuTorch itself is not needed.

    Args:
        model: the module, which gives the computation. It is not changed.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        example: one batch of real data: a tensor, a tuple of arguments or a mapping of keywords.
        dynamic_shapes: the axes that stay free, as `torch.export.export` takes them. By default the
            program takes only the shapes of `example`.

    Returns:
        The program. `sf.export.kernels` lists what each layer runs as.

    Raises:
        ValueError: if `small` does not fit `model`, if `torch.export` cannot trace the model, or if
            the program does not compute what `sf.apply` does.

    >>> model, x = torch.nn.Linear(32, 4), torch.randn(8, 32)
    >>> int4, int8 = sf.formats.integer(4, group=32), sf.formats.integer(8)
    >>> tx = sf.quantize(sf.weights(model), int4, activations=int8, dynamic="token")
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> sf.export.kernels(sf.export.program(model, small, x)).column("kernel")
    {'weight': 'dynamic int4'}
    """
    model, small = model_state.without_parametrizations(model, small)
    leaves = {n: to_cpu_float32(x) for n, x in model_state.by_own_name(model, small).items()}
    call = map_tensors(to_cpu_float32, call_of(model, example))
    with spinner("Exporting a program"), torch.no_grad(), warnings.catch_warnings():
        for message in _OF_TORCH_ITSELF:
            warnings.filterwarnings("ignore", message)
        model = _in_float32(model)
        run = outputs_on(call, model, leaves)
        reference = Reference.of(model, leaves, run)
        ranges = widened_ranges(recorded_ranges(model, leaves), model, leaves, run)
        floats = _trace(model, leaves, call, dynamic_shapes, as_applied=False)
        layers = take_layers(floats, leaves)
        rewrite = functools.partial(Rewriter, floats, layers, ranges)
        fast = [key for key, kernel in rewrite(()).kernels.items() if kernel != FLOAT]
        excess = functools.cache(lambda some: reference.excess(run(rewrite(some).module)))
        exact = blamed(fast, with_margin(excess, frozenset(fast), reference.aim(leaves)))
        if exact is None:  # the model needs the very rounding that it was made with
            floats = _trace(model, leaves, call, dynamic_shapes, as_applied=True)
            layers = take_layers(floats, leaves)
            exact = frozenset(layers)
        final = Rewriter(floats, layers, ranges, exact)
        exported = torch.export.export(final.module, *call, dynamic_shapes=dynamic_shapes)
        fix = "Check that the model's code traces with torch.export, and draws no random numbers"
        reference.require(run(exported.module()), "the program", fix)
    table = _kernel_table(model, leaves, layers, final.kernels, exact)
    exported.graph_module.meta.setdefault("custom", {})[_KERNELS] = dict(table)
    return exported


def program_kernels(exported: torch.export.ExportedProgram) -> Table | None:
    """The table that `program` left in its result, which `torch.export.save` keeps."""
    rows = exported.graph_module.meta.get("custom", {}).get(_KERNELS)
    return None if rows is None else Table({n: dict(row) for n, row in rows.items()}, "Kernels")


def program_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The fastest kernel that each layer's formats allow."""
    return layer_table(model, leaves, lambda name, leaf: (best_kernel(leaf), None))


def _in_float32(model: nn.Module) -> nn.Module:
    """A copy in eval mode on the CPU. It shares the tensors that need no change."""
    own = (*model.named_parameters(), *model.named_buffers())
    held: Any = {name: x if x.is_meta else to_cpu_float32(x) for name, x in own}
    return model_state.copy_with(model, held).eval()


def _trace(
    model: nn.Module, leaves: dict[str, Any], call: Call, dynamic_shapes: Any, as_applied: bool
) -> fx.GraphModule:
    """The graph on decoded weights, with the tree's activations. Only `as_applied` keeps fine rounding."""
    decoded = model_state.copy_with(model, dense(leaves)).requires_grad_(False)
    hooks: dict[str, Hook] = {}
    for site, activation in activation_hooks(leaves).items():
        if as_applied or not only_rounds_finely(activation):
            hooks[site] = functools.partial(_in_float, activation)
        elif site in leaves and dynamic_shapes is None and _is_recurrent(layer_of(model, site)):
            hooks[site] = lambda values: values  # so that each step shows as linear layers
    own_forward: Callable[..., Any] = decoded.forward

    @functools.wraps(own_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        weights: Leaves = dict(decoded.named_parameters())
        return Tap(weights, hooks).run(own_forward, *args, **(kwargs | options))

    options = without_cache(decoded, {})
    decoded.forward = forward
    try:
        traced = torch.export.export(decoded, *call, dynamic_shapes=dynamic_shapes)
    except Exception as error:  # the model ran just now, so the tracing is at fault
        raise ValueError(
            f"torch.export cannot trace this {type(model).__name__}: "
            f"{str(error).strip().partition(chr(10))[0]}. If its code branches on its data, as a "
            "detector's post-processing does, export the part before that. If it fixes an axis "
            "that dynamic_shapes leaves free, take that axis out."
        ) from error
    return traced.module(check_guards=False)


def _is_recurrent(layer: nn.Module) -> bool:
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase)


def _in_float(activation: Activation, values: Tensor) -> Tensor:
    values = activation.sparsified(values)
    if activation.format is None or activation.format.group:
        return activation(values)
    return activation.format.round(values, activation.grid_for(values))


def _kernel_table(
    model: nn.Module,
    leaves: dict[str, Any],
    layers: Mapping[str, Layer],
    kernels: Mapping[str, str],
    exact: frozenset[str],
) -> Table:
    found: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for key, layer in layers.items():
        found[layer.name][kernels[key]] = None
    table = layer_table(model, leaves, lambda name, _: (", ".join(found[name]) or FLOAT, None))
    for key, layer in layers.items():
        if layer.norm is not None:
            table[layer.name]["fused"] = "BatchNorm"
        if key in exact:
            table[layer.name]["reason"] = "its faster kernel would add too much error"
    return table
