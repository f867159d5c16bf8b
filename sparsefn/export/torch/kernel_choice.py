"""Choosing a kernel for each compressed layer of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsefn.base.selectors import Selector, partition
from sparsefn.base.table import Table
from sparsefn.base.validation import format_names
from sparsefn.export.integers import is_integer, only_rounds_finely, trained_limits
from sparsefn.export.layer_table import layer_row
from sparsefn.export.torch.candidates import (
    DENSE,
    Kernel,
    candidates,
    fits_bfloat16,
    inner_candidates,
)
from sparsefn.export.torch.costs import SLOWER
from sparsefn.export.torch.inner_kernels import HOSTS
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, meta_leaves
from sparsefn.models.peft import dora_layers
from sparsefn.models.sites import activation_hooks, split_site
from sparsefn.torch_compat.modules import has_forward_hooks

_BFLOAT16_KERNELS = ("int4 weights", "int8 weights", "bfloat16 weights")
_SMALL = 2**17  # compressed weights


class Choice(NamedTuple):
    """The kernel of one layer. A tied weight has a choice for each layer that uses it.

    Attributes:
        host: the path of the attention or recurrent layer that the kernel runs inside, if any.
        is_rounded: whether a dense layer's inputs are rounded even if that is to 8 bits or more.
        notes: further columns of the table.
    """

    name: str
    path: str
    layer: nn.Module
    leaf: Compressed
    kernel: Kernel
    host: str | None
    is_rounded: bool
    notes: dict[str, str]


def choose_kernels(
    model: nn.Module, leaves: dict[str, Any], forced: Mapping[Selector, str], exact: bool
) -> Iterator[Choice]:
    parts = partition(forced, meta_leaves(leaves), whole=False)
    wanted = {name: kernel for part, kernel in parts for name in part}
    quantized = [x for x in leaves.values() if isinstance(x, Compressed) and x.format]
    # Among layers with 8-bit inputs, one that has none was left in float as it is sensitive.
    has_int8_inputs = 2 * sum("input" in x.activations for x in quantized) > len(quantized)
    has_weight_only = not has_int8_inputs and any(not x.activations for x in quantized)
    is_small, read_by_model = is_small_model(leaves), dora_layers(model)
    names = {leaf: name for name, leaf in model.named_parameters()}
    hosts = {} if exact else _hosts(model, leaves)
    for path, layer in model.named_modules():
        for key, parameter in layer.named_parameters(recurse=False):
            leaf = leaves[name := names[parameter]]
            if isinstance(leaf, Tensor):
                # A language model's head, left in float32, would take a third of each token's time.
                is_linear = key == "weight" and type(layer) is nn.Linear
                if exact or not (has_weight_only and is_linear and fits_bfloat16(leaf)):
                    continue
                leaf = Compressed(leaf, leaf.dtype)
            is_free, host = not exact and name not in wanted, hosts.get(layer)
            # A small convolution may yet have large images, which only its plan will see.
            may_skip = is_free and (not is_small or len(leaf.shape) > 2)
            if host is not None:
                fitting = inner_candidates(model.get_submodule(host), leaf, may_skip)
            elif key != "weight" or has_forward_hooks(layer) or layer in read_by_model:
                fitting = [DENSE]
            else:
                fitting = candidates(layer, leaf, may_skip)
            inputs = leaf.activations.get("input")
            is_wide = bool(inputs and only_rounds_finely(inputs) and not is_integer(inputs.format))
            if name in wanted:
                fitting = [_forced_kernel(name, leaf, fitting, wanted[name])]
            elif exact or is_wide or (has_int8_inputs and leaf.format and inputs is None):
                fitting = [kernel for kernel in fitting if kernel.name not in _BFLOAT16_KERNELS]
            kernel = next(kernel for kernel in fitting if kernel.is_available)
            # Rounding within a recurrence would turn its one kernel into a loop in Python.
            skips = not is_small or isinstance(layer, nn.RNNBase) or is_wide
            is_rounded = not (is_free and skips) or trained_limits(leaf) is not None
            notes = _notes(leaf, fitting, kernel, is_free)
            yield Choice(name, path, layer, leaf, kernel, host, is_rounded, notes)


def kernel_table(choices: list[Choice]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    for choice in choices:
        row = layer_row(choice.layer, choice.leaf, kernel=choice.kernel.name, **choice.notes)
        rows[f"{choice.path}.weight" if choice.name in rows else choice.name] = row
    return Table(rows, "Kernels")


def needs_tap(
    site: str, activation: Activation, leaves: dict[str, Any], choices: list[Choice], exact: bool
) -> bool:
    """Kernels handle their own inputs. Elsewhere, rounding to 8 bits or more may be skipped."""
    name, place = split_site(site, leaves)
    if place != "input":
        return exact or not only_rounds_finely(activation)
    dense = [choice for choice in choices if choice.name == name and choice.kernel.build is None]
    return any(choice.is_rounded or not only_rounds_finely(activation) for choice in dense)


def is_small_model(leaves: dict[str, Any]) -> bool:
    """Whether the model's time goes to Python, so that it may as well round as `sf.apply` does."""
    return sum(x.shape.numel() for x in leaves.values() if isinstance(x, Compressed)) < _SMALL


def _forced_kernel(name: str, leaf: Compressed, fitting: list[Kernel], wanted: str) -> Kernel:
    available = {kernel.name: kernel for kernel in fitting if kernel.is_available}
    if wanted not in available:
        cause = ", which this torch lacks" if any(k.name == wanted for k in fitting) else ""
        raise ValueError(
            f"{name!r}, {leaf}, cannot run on {wanted!r}{cause}. "
            f"Choose among {format_names(available, 9)}."
        )
    return available[wanted]


def _hosts(model: nn.Module, leaves: dict[str, Any]) -> dict[nn.Module, str]:
    """For each module in an attention or a recurrent layer, the path of that layer.

    There are none if a tap must follow the model's activations, as it would not see their kernels.
    """
    hooks = activation_hooks(leaves)
    if not all(site in leaves or only_rounds_finely(x) for site, x in hooks.items()):
        return {}
    hosts = [
        (path, x) for path, x in model.named_modules() if type(x).__module__.startswith("torch.")
    ]
    hosts = [(path, x) for path, x in hosts if isinstance(x, HOSTS) and "forward" not in vars(x)]
    return {inner: path for path, host in hosts for inner in host.modules()}


def _notes(
    leaf: Compressed, fitting: list[Kernel], kernel: Kernel, is_free: bool
) -> dict[str, str]:
    """The faster kernels that this torch lacks, or why a layer with integer inputs is not in int8."""
    if faster := fitting[: fitting.index(kernel)]:
        return {"unavailable": ", ".join(other.name for other in faster)}
    inputs = leaf.activations.get("input")
    has_integers = inputs is not None and is_integer(inputs.format) and is_integer(leaf.format)
    if not (is_free and has_integers and kernel.name in ("float", "dense")):
        return {}
    fits = any(other.name == "int8" for other in fitting)
    return {"reason": SLOWER if fits else "no int8 kernel takes this layer"}
