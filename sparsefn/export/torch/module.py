"""A copy of a model that runs on torch's low-precision and sparse kernels."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from sparsefn.base.progress import spinner
from sparsefn.base.selectors import Selector
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree
from sparsefn.export.example import outputs_on
from sparsefn.export.torch.candidates import DENSE
from sparsefn.export.torch.exported_forward import ExportedForward
from sparsefn.export.torch.inner_kernels import HostForward
from sparsefn.export.torch.int8_convolution import Int8Convolution
from sparsefn.export.torch.kernel_choice import (
    Choice,
    choose_kernels,
    is_small_model,
    kernel_table,
    needs_tap,
)
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.export.torch.planned_forward import PlannedForward
from sparsefn.export.verify import Reference, blamed, with_margin
from sparsefn.formats.compressed import dense
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call, call_of
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.runner import copy_call
from sparsefn.models.sites import activation_hooks
from sparsefn.torch_compat.modules import replace_modules

M = TypeVar("M", bound=nn.Module)
_CONVOLUTIONS = (Int8Convolution, nn.Conv2d)
_TOO_ROUGH = "its faster kernel would add too much error"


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
    model = _detached(model)
    choices = list(choose_kernels(model, leaves, kernels or {}, exact))
    if example is None:
        return _assemble(model, leaves, choices, exact)  # type: ignore[no-any-return]
    with spinner("Checking the exported module"), torch.no_grad():
        return _verified(model, leaves, choices, exact, call_of(model, example))  # type: ignore[no-any-return]


def module_kernels(fast: nn.Module) -> Table | None:
    """What each layer ran as in the latest call, if `fast` came from `module`."""
    if not isinstance(found := getattr(fast, "_exported", None), _Exported):
        return None
    rows = {name: dict(row) for name, row in found.table.items()}
    names: Any = {weight: name for name, weight in fast.named_parameters()}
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
    return kernel_table(list(choose_kernels(_detached(model), leaves, {}, False)))


def _detached(model: M) -> M:
    """`sf.attach` gives layers a `forward` of their own, which would keep kernels out of them."""
    if not any("forward" in vars(layer) for layer in model.modules()):
        return model
    own = (*model.named_parameters(), *model.named_buffers())
    return model_state.copy_with(model, {name: x.detach() for name, x in own})


def _assemble(model: nn.Module, leaves: dict[str, Any], choices: list[Choice], exact: bool) -> Any:
    fast, layers = _copy_with_kernels(model, leaves, choices)
    hooks = {
        site: activation
        for site, activation in activation_hooks(leaves).items()
        if needs_tap(site, activation, leaves, choices, exact)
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
    planned = _plan_blocks(fast, is_small_model(leaves)) if plans else []
    fast._exported = _Exported(kernel_table(choices), planned)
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
    model: nn.Module, leaves: dict[str, Any], choices: list[Choice], exact: bool, call: Call
) -> Any:
    """The copy in which the fewest layers must be dense for it to keep the bound on `call`."""
    run = outputs_on(call, model, leaves)
    reference = Reference.of(model, leaves, run)
    choices = [x._replace(kernel=x.kernel.built_once()) for x in choices]

    def assemble(dense: Collection[str], as_applied: bool = False) -> Any:
        change: Any = {"kernel": DENSE, "is_rounded": as_applied, "notes": {"reason": _TOO_ROUGH}}
        changed = [x._replace(**change) if x.name in dense else x for x in choices]
        return _assemble(model, leaves, changed, exact or as_applied)

    def outputs(fast: nn.Module) -> Leaves:
        # Blocks inside one that cannot be recorded are fused in the second call.
        args, kwargs = copy_call(call)
        fast(*args, **kwargs)
        return run(fast)

    while True:
        try:
            found = outputs(fast := assemble(()))
            break
        except (TypeError, AttributeError) as error:
            if (name := getattr(error, "packed_weight", None)) is None:
                raise
        read: Any = {"kernel": DENSE, "notes": {"reason": "the model reads this weight itself"}}
        choices = [x._replace(**read) if x.name == name else x for x in choices]

    @functools.cache
    def excess(some: frozenset[str]) -> float:
        return reference.excess(outputs(assemble(some)) if some else found)

    suspects = list(dict.fromkeys(x.name for x in choices if x.kernel.build))
    dense = blamed(suspects, with_margin(excess, frozenset(suspects), reference.aim(leaves)))
    if dense == frozenset():
        return fast
    fast = assemble(suspects, as_applied=True) if dense is None else assemble(dense)
    fix = "Check that the model gives the same result each time, and that a copy of it does too"
    reference.require(outputs(fast), "the exported module", fix)
    return fast


def _copy_with_kernels(
    model: nn.Module, leaves: dict[str, Any], choices: list[Choice]
) -> tuple[Any, list[KernelLayer]]:
    """Returns a copy of `model` on `leaves`, and the layers of it that now run a kernel."""
    users = collections.Counter(x for m in model.modules() for x in m.parameters(recurse=False))
    built = collections.Counter(
        choice.name for choice in choices if choice.kernel.build and choice.host is None
    )
    # A weight that only kernels use is never decoded.
    unread = {name for name, count in built.items() if count == users[model.get_parameter(name)]}
    fast = model_state.copy_with(
        model, {n: torch.empty(0) if n in unread else dense(x) for n, x in leaves.items()}
    )
    layers: dict[nn.Module, KernelLayer] = {}
    for choice in choices:
        if choice.kernel.build is None:
            continue
        parts = choice.name, choice.leaf, choice.kernel.build()
        if choice.host is None:
            layer = fast.get_submodule(choice.path)
            layers[layer] = KernelLayer(layer, *parts)
        else:
            host = fast.get_submodule(choice.host)
            HostForward.add(host, fast.get_parameter(choice.name), KernelLayer(nn.Module(), *parts))
    replace_modules(fast, layers)
    return layers.get(fast, fast), list(layers.values())


def _refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise TypeError(
        "transformers cannot load these kernels. Use sf.export.huggingface(model, small, folder)."
    )
