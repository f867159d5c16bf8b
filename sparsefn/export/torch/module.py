"""A copy of a model that runs on torch's low-precision and sparse kernels."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.progress import spinner
from sparsefn.base.selectors import Selector, partition
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import format_names
from sparsefn.export.example import blamed_with_margin, outputs_on
from sparsefn.export.integers import is_integer, only_rounds_finely, trained_limits
from sparsefn.export.layer_table import layer_row
from sparsefn.export.torch.exported_forward import ExportedForward
from sparsefn.export.torch.int8_convolution import Int8Convolution
from sparsefn.export.torch.kernel_choice import DENSE, Kernel, candidates, fits_bfloat16
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.export.torch.planned_forward import PlannedForward
from sparsefn.export.verify import Reference
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense, meta_leaves
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call, call_of
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.peft import dora_layers
from sparsefn.models.sites import activation_hooks, split_site
from sparsefn.torch_compat.modules import has_forward_hooks, replace_modules

M = TypeVar("M", bound=nn.Module)
_BFLOAT16_KERNELS = ("int4 weights", "int8 weights", "bfloat16 weights")
_CONVOLUTIONS = (Int8Convolution, nn.Conv2d)
_SMALL = 2**17  # compressed weights
_TOO_ROUGH = "its faster kernel would add too much error"


class _Choice(NamedTuple):
    """The kernel of one layer. A tied weight has a choice for each layer that uses it.

    Attributes:
        unavailable: the faster kernels that fit the layer, but that this torch lacks.
        is_rounded: whether a dense layer's inputs are rounded even if that is to 8 bits or more.
    """

    name: str
    path: str
    layer: nn.Module
    leaf: Compressed
    kernel: Kernel
    unavailable: list[str]
    is_rounded: bool


class _Exported(NamedTuple):
    """What `kernels` reads from an exported module."""

    table: Table
    planned: list[PlannedForward]


@torch.inference_mode(False)  # so that a change to the codes can be noticed
def module(
    model: M,
    small: Tree,
    example: Any = None,
    *,
    kernels: Mapping[Selector, str] | None = None,
    exact: bool = False,
) -> M:
    """Makes a copy of `model` for inference, with each compressed layer on the fastest kernel.

    The copy masks, thresholds and rounds activations as `small` says. It suits this machine's CPU,
    so ship the `sf.save` file and export where the model will run. Its first call fuses the
    convolutions, and checks each kernel that rounds in a way of its own.

    Args:
        model: the module, which gives the computation. It is not changed.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        example: one batch of real data. The copy is then run on it and compared with `sf.apply`, and
            layers whose kernels add too much error become dense.
        kernels: for each selector, the name of a kernel to use in place of the fastest.
        exact: round just as `sf.apply` does, at a cost in speed. By default weight-only kernels work
            in bfloat16, and 8-bit rounding is left out wherever no int8 kernel gains by it.

    Returns:
        A module in eval mode that needs no gradients. `sf.export.kernels` lists its kernels.

    Raises:
        ValueError: if `small` does not fit `model`, if a kernel in `kernels` does not fit its layer,
            or if the copy does not compute on `example` what `sf.apply` does.

    >>> model = torch.nn.Linear(64, 16)
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> fast = sf.export.module(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> fast(torch.randn(2, 64)).shape
    torch.Size([2, 16])
    """
    model, small = model_state.without_parametrizations(model, small)
    leaves = model_state.by_own_name(model, small)
    choices = list(_choose_kernels(model, leaves, kernels or {}, exact))
    if example is None:
        return _assemble(model, leaves, choices, exact)  # type: ignore[no-any-return]
    with spinner("Checking the exported module"), torch.no_grad():
        return _verified(model, leaves, choices, exact, call_of(model, example))  # type: ignore[no-any-return]


def module_kernels(fast: nn.Module) -> Table | None:
    """What each layer ran as in the latest call, if `fast` came from `module`."""
    if not isinstance(found := getattr(fast, "_exported", None), _Exported):
        return None
    rows = {name: dict(row) for name, row in found.table.items()}
    names = {weight: name for name, weight in fast.named_parameters()}
    plans = [forward.latest for forward in found.planned if forward.latest is not None]
    latest = {names.get(key, key): row for plan in plans[::-1] for key, row in plan.rows.items()}
    for name, row in latest.items():  # an outer block's plan comes before an inner one's
        rows.get(name, {}).update({column: text for column, text in row.items() if text})
    for layer in fast.modules():
        precision = isinstance(layer, KernelLayer) and getattr(layer.kernel, "precision", None)
        if precision and not precision.is_enough:
            rows[layer.name].update(kernel="float", reason=_TOO_ROUGH)  # type: ignore[index]
    return Table(rows, "Kernels")


def module_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The kernels that `module` would choose."""
    return _kernel_table(list(_choose_kernels(model, leaves, {}, False)))


def _assemble(model: nn.Module, leaves: dict[str, Any], choices: list[_Choice], exact: bool) -> Any:
    fast, layers = _copy_with_kernels(model, leaves, choices)
    hooks = {
        site: activation
        for site, activation in activation_hooks(leaves).items()
        if _needs_tap(site, activation, leaves, choices, exact)
    }
    for layer in layers:
        layer.tapped = bool(hooks) and not hasattr(layer, "num_embeddings")
    fast.eval().requires_grad_(False)
    if is_pretrained_model(fast):
        fast.save_pretrained = _refuse_saving
    has_int8 = any(isinstance(layer.kernel, Int8Convolution) for layer in layers)
    has_float = any(len(x.leaf.shape) == 4 and "input" in x.leaf.activations for x in choices)
    plans = (has_int8 or has_float) and not (hooks or exact)
    if hooks or has_int8 or plans:
        fast.forward = ExportedForward(fast, hooks, has_int8 or plans)
    planned = _plan_blocks(fast, _is_small(leaves)) if plans else []
    fast._exported = _Exported(_kernel_table(choices), planned)
    return fast


def _plan_blocks(fast: nn.Module, is_small: bool) -> list[PlannedForward]:
    """Gives a `PlannedForward` to each module that has a convolution, outermost first."""
    planned = []
    for block in fast.modules():
        is_kernel = isinstance(block, Int8Convolution)
        if not is_kernel and any(isinstance(x, _CONVOLUTIONS) for x in block.modules()):
            own = vars(block).get("forward") or functools.partial(type(block).forward, block)
            planned.append(PlannedForward(block, own, is_small))
            vars(block)["forward"] = planned[-1]
    return planned


def _verified(
    model: nn.Module, leaves: dict[str, Any], choices: list[_Choice], exact: bool, call: Call
) -> Any:
    """The copy in which the fewest layers must be dense for it to keep the bound on `call`."""
    run = outputs_on(call)
    reference = Reference.of(model, leaves, run)
    choices = [x._replace(kernel=x.kernel.built_once()) for x in choices]

    def assemble(dense: Collection[str], as_applied: bool = False) -> Any:
        changed = [
            x._replace(kernel=DENSE, is_rounded=as_applied) if x.name in dense else x
            for x in choices
        ]
        fast = _assemble(model, leaves, changed, exact or as_applied)
        for name in dense:
            fast._exported.table[name]["reason"] = _TOO_ROUGH
        return fast

    def outputs(fast: nn.Module) -> Leaves:
        run(fast)  # blocks inside one that cannot be recorded are fused in the second call
        return run(fast)

    if reference.excess(outputs(fast := assemble(()))) <= 1:
        return fast
    suspects = list(dict.fromkeys(x.name for x in choices if x.kernel.build))
    dense = blamed_with_margin(suspects, lambda some: reference.excess(outputs(assemble(some))))
    fast = assemble(suspects, as_applied=True) if dense is None else assemble(dense)
    fix = "Check that the model gives the same result each time, and that a copy of it does too"
    reference.require(outputs(fast), "the exported module", fix)
    return fast


def _is_small(leaves: dict[str, Any]) -> bool:
    """Whether the model's time goes to Python, so that it may as well round as `sf.apply` does."""
    return sum(x.shape.numel() for x in leaves.values() if isinstance(x, Compressed)) < _SMALL


def _choose_kernels(
    model: nn.Module, leaves: dict[str, Any], forced: Mapping[Selector, str], exact: bool
) -> Iterator[_Choice]:
    parts = partition(forced, meta_leaves(leaves), whole=False)
    wanted = {name: kernel for part, kernel in parts for name in part}
    quantized = [x for x in leaves.values() if isinstance(x, Compressed) and x.format]
    # Among layers with 8-bit inputs, one that has none was left in float as it is sensitive.
    has_int8_inputs = 2 * sum("input" in x.activations for x in quantized) > len(quantized)
    has_weight_only = not has_int8_inputs and any(not x.activations for x in quantized)
    is_small = _is_small(leaves)
    names = {leaf: name for name, leaf in model.named_parameters()}
    read_by_model = dora_layers(model)
    for path, layer in model.named_modules():
        for key, parameter in layer.named_parameters(recurse=False):
            leaf = leaves[name := names[parameter]]
            if isinstance(leaf, Tensor):
                # A language model's head, left in float32, would take a third of each token's time.
                is_linear = key == "weight" and type(layer) is nn.Linear
                if exact or not (has_weight_only and is_linear and fits_bfloat16(leaf)):
                    continue
                leaf = Compressed(leaf, leaf.dtype)
            replaceable = key == "weight" and not (
                has_forward_hooks(layer) or layer in read_by_model
            )
            is_free = not exact and name not in wanted
            # A small convolution may yet have large images, which only its plan will see.
            may_skip = is_free and (not is_small or len(leaf.shape) > 2)
            fitting = candidates(layer, leaf, may_skip) if replaceable else [DENSE]
            inputs = leaf.activations.get("input")
            is_wide = bool(inputs and only_rounds_finely(inputs) and not is_integer(inputs.format))
            if name in wanted:
                fitting = [_forced_kernel(name, leaf, fitting, wanted[name])]
            elif exact or is_wide or (has_int8_inputs and leaf.format and inputs is None):
                fitting = [kernel for kernel in fitting if kernel.name not in _BFLOAT16_KERNELS]
            at = [kernel.is_available for kernel in fitting].index(True)
            # Rounding within a recurrence would turn its one kernel into a loop in Python.
            skips = not is_small or isinstance(layer, nn.RNNBase) or is_wide
            is_rounded = not (is_free and skips) or trained_limits(leaf) is not None
            unavailable = [kernel.name for kernel in fitting[:at]]
            yield _Choice(name, path, layer, leaf, fitting[at], unavailable, is_rounded)


def _forced_kernel(name: str, leaf: Compressed, fitting: list[Kernel], wanted: str) -> Kernel:
    available = {kernel.name: kernel for kernel in fitting if kernel.is_available}
    if wanted not in available:
        cause = ", which this torch lacks" if any(k.name == wanted for k in fitting) else ""
        raise ValueError(
            f"{name!r}, {leaf}, cannot run on {wanted!r}{cause}. "
            f"Choose among {format_names(available, 9)}."
        )
    return available[wanted]


def _copy_with_kernels(
    model: nn.Module, leaves: dict[str, Any], choices: list[_Choice]
) -> tuple[Any, list[KernelLayer]]:
    """Returns a copy of `model` on `leaves`, and the layers of it that now run a kernel."""
    users = collections.Counter(x for m in model.modules() for x in m.parameters(recurse=False))
    built = collections.Counter(choice.name for choice in choices if choice.kernel.build)
    # A weight that only kernels use is never decoded.
    unread = {name for name, count in built.items() if count == users[model.get_parameter(name)]}
    fast = model_state.copy_with(
        model, {n: torch.empty(0) if n in unread else dense(x) for n, x in leaves.items()}
    )
    layers: dict[nn.Module, KernelLayer] = {}
    for choice in choices:
        if choice.kernel.build is not None:
            layer = fast.get_submodule(choice.path)
            layers[layer] = KernelLayer(layer, choice.name, choice.leaf, choice.kernel.build())
    replace_modules(fast, layers)
    return layers.get(fast, fast), list(layers.values())


def _kernel_table(choices: list[_Choice]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    for name, path, layer, leaf, kernel, unavailable, _ in choices:
        note = {"unavailable": ", ".join(unavailable)} if unavailable else {}
        row = layer_row(layer, leaf, kernel=kernel.name, **note)
        rows[f"{path}.weight" if name in rows else name] = row
    return Table(rows, "Kernels")


def _refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise TypeError(
        "transformers cannot load these kernels. Use sf.export.huggingface(model, small, folder)."
    )


def _needs_tap(
    site: str, activation: Activation, leaves: dict[str, Any], choices: list[_Choice], exact: bool
) -> bool:
    """Kernels handle their own inputs. Elsewhere, rounding to 8 bits or more may be skipped."""
    name, place = split_site(site, leaves)
    if place != "input":
        return exact or not only_rounds_finely(activation)
    dense = [choice for choice in choices if choice.name == name and choice.kernel.build is None]
    return any(choice.is_rounded or not only_rounds_finely(activation) for choice in dense)
