"""A copy of a model that runs on torch's low-precision and sparse kernels."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefn.base.selectors import Selector, partition
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree, map_tensors
from sparsefn.base.validation import format_names
from sparsefn.export.integers import is_integer
from sparsefn.export.layer_table import layer_row
from sparsefn.export.substitution import SubstituteProducts
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.fusing import FusedForward, fuse_blocks
from sparsefn.export.torch.int8_convolution import Int8Convolution
from sparsefn.export.torch.kernel_choice import DENSE, Kernel, candidates, fits_bfloat16
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense, meta_leaves
from sparsefn.models import state as model_state
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.peft import dora_layers
from sparsefn.models.sites import activation_hooks, split_site
from sparsefn.models.tap import Tap
from sparsefn.torch_compat.modules import has_forward_hooks, replace_modules

M = TypeVar("M", bound=nn.Module)
_BFLOAT16_KERNELS = ("int4 weights", "int8 weights", "bfloat16 weights")


class _Choice(NamedTuple):
    """The kernel of one layer. A tied weight has a choice for each layer that uses it.

    Attributes:
        unavailable: the faster kernels that fit the layer, but that this torch lacks.
    """

    name: str
    path: str
    layer: nn.Module
    leaf: Compressed
    kernel: Kernel
    unavailable: list[str]


class _Exported(NamedTuple):
    """What `kernels` reads from an exported module."""

    table: Table
    fused: list[FusedForward]


@torch.inference_mode(False)  # so that a change to the codes can be noticed
def module(
    model: M, small: Tree, *, kernels: Mapping[Selector, str] | None = None, exact: bool = False
) -> M:
    """Makes a copy of `model` for inference, with each compressed layer on the fastest kernel.

    The copy masks, thresholds and rounds activations as `small` says. It suits this machine's CPU,
    so ship the `sf.save` file and export where the model will run.

    Args:
        model: the module, which gives the computation. It is not changed.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        kernels: for each selector, the name of a kernel to use in place of the fastest.
        exact: round just as `sf.apply` does, at a cost in speed. By default weight-only kernels work
            in bfloat16, and 8-bit outputs, adds and attention are left in float.

    Returns:
        A module in eval mode that needs no gradients. `sf.export.kernels` lists its kernels.

    Raises:
        ValueError: if `small` does not fit `model`, or a kernel in `kernels` does not fit its layer.

    >>> model = torch.nn.Linear(64, 16)
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> fast = sf.export.module(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> fast(torch.randn(2, 64)).shape
    torch.Size([2, 16])
    """
    model, small = model_state.without_parametrizations(model, small)
    leaves = model_state.by_own_name(model, small)
    choices = list(_choose_kernels(model, leaves, kernels or {}, exact))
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
    fused = [] if hooks or exact else fuse_blocks(fast)
    channels_last = any(isinstance(layer.kernel, Int8Convolution) for layer in layers)
    if hooks or channels_last:
        fast.forward = _ExportedForward(fast, hooks, channels_last)
    fast._exported = _Exported(_kernel_table(choices), fused)
    for forward in fused:
        forward.freeze()
    return fast  # type: ignore[no-any-return]


def module_kernels(fast: nn.Module) -> Table | None:
    """What each layer runs as at present, if `fast` came from `module`."""
    if not isinstance(found := getattr(fast, "_exported", None), _Exported):
        return None
    rows = {name: dict(row) for name, row in found.table.items()}
    for forward in filter(FusedForward.is_active, found.fused):  # outer blocks come first
        for name, absorbed in forward.fusions.items():
            rows[name].setdefault("fused", ", ".join(absorbed))
    return Table(rows, "Kernels")


def module_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The kernels that `module` would choose."""
    return _kernel_table(list(_choose_kernels(model, leaves, {}, False)))


def _choose_kernels(
    model: nn.Module, leaves: dict[str, Any], forced: Mapping[Selector, str], exact: bool
) -> Iterator[_Choice]:
    parts = partition(forced, meta_leaves(leaves), whole=False)
    wanted = {name: kernel for part, kernel in parts for name in part}
    has_weight_only = any(
        isinstance(x, Compressed) and x.format and not x.activations for x in leaves.values()
    )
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
            fitting = candidates(layer, leaf) if replaceable else [DENSE]
            if name in wanted:
                fitting = [_forced_kernel(name, leaf, fitting, wanted[name])]
            elif exact:
                fitting = [kernel for kernel in fitting if kernel.name not in _BFLOAT16_KERNELS]
            at = [kernel.is_available for kernel in fitting].index(True)
            yield _Choice(name, path, layer, leaf, fitting[at], [k.name for k in fitting[:at]])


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
    for name, path, layer, leaf, kernel, unavailable in choices:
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
    """Kernels handle their own inputs. Elsewhere, plain 8-bit rounding is skipped unless `exact`."""
    name, place = split_site(site, leaves)
    if place == "input":
        return any(choice.name == name and choice.kernel.build is None for choice in choices)
    format, only_rounds = activation.format, activation.mask is activation.threshold is None
    return exact or not (only_rounds and format and is_integer(format) and format.bits == 8)


class _ExportedForward:
    """A model's `forward`, under the modes that its kernels and activations need."""

    def __init__(
        self, model: nn.Module, hooks: Mapping[str, Activation], channels_last: bool
    ) -> None:
        self.model, self.channels_last = model, channels_last
        self.instance_forward = vars(model).get("forward")
        self.hooks = {site: ActivationQuantizer(activation) for site, activation in hooks.items()}

    @property
    def __signature__(self) -> inspect.Signature:  # transformers reads it
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.channels_last:
            return self._with_hooks(*args, **kwargs)
        with _ViewChannelsLast():
            out = self._with_hooks(*args, **kwargs)
        return map_tensors(Tensor.contiguous, out)

    def _with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        if not self.hooks:
            return self._forward(*args, **kwargs)
        layers = [m for m in self.model.modules() if isinstance(m, KernelLayer) and m.tapped]
        markers = {layer.name: layer.marker for layer in layers}
        tap = Tap({**markers, **dict(self.model.named_parameters())}, self.hooks)
        tap.names.update({layer.marker: layer.name for layer in layers})  # tied ones share a name
        with SubstituteProducts({layer.marker: layer.substitute for layer in layers}):
            return tap.run(self._forward, *args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.instance_forward is not None:
            return self.instance_forward(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)


class _ViewChannelsLast(TorchFunctionMode):
    """Lets a model `view` an image whose channels are now last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (Tensor.view, Tensor.view_as)
            and args[0].ndim > 3
            and not args[0].is_contiguous()
        ):
            if torch.compiler.is_compiling():
                return func(args[0].contiguous(), *args[1:], **(kwargs or {}))
            try:
                return func(*args, **(kwargs or {}))
            except RuntimeError:
                args[0].set_(args[0].contiguous())  # so that writes to the view still reach it
        return func(*args, **(kwargs or {}))
