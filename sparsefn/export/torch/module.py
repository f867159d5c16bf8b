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
from sparsefn.export.swapping import Swapping
from sparsefn.export.torch.convolution import Int8Convolution
from sparsefn.export.torch.fusing import fuse
from sparsefn.export.torch.kernel_choice import DENSE, Build, candidates, fits_bfloat16
from sparsefn.export.torch.packed import Packed
from sparsefn.export.torch.rounding import Rounding
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense, meta_leaves
from sparsefn.models import state as model_state
from sparsefn.models.sites import activation_hooks, split_site
from sparsefn.models.tap import Tap

M = TypeVar("M", bound=nn.Module)
_ROUGH = ("int4 weights", "int8 weights", "bfloat16 weights")


class _Use(NamedTuple):
    """One module's use of a compressed leaf, and the kernel that it gets."""

    name: str
    layer: nn.Module
    leaf: Compressed
    kernel: str
    build: Build | None


@torch.inference_mode(False)  # so that a change to the codes can be noticed
def module(
    model: M, small: Tree, *, kernels: Mapping[Selector, str] | None = None, exact: bool = False
) -> M:
    """A copy of `model` for inference, with each compressed layer on the fastest kernel that fits.

    `sf.export.kernels` lists the choices. Buffers that `small` lacks are the model's own.

    Args:
        kernels: a kernel for some layers, in place of the fastest.
        exact: round just as `sf.apply` does, at a cost in speed. By default weight-only kernels work
            in bfloat16, and 8-bit outputs, adds and attention are left in float.

    >>> model = torch.nn.Linear(64, 16)
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> fast = sf.export.module(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> sf.export.kernels(fast).column("kernel")
    {'weight': 'int4 weights'}
    """
    leaves = model_state.by_own_name(model, small)
    uses = list(_uses(model, leaves, kernels or {}, exact))
    holders = collections.Counter(x for m in model.modules() for x in m.parameters(recurse=False))
    built = collections.Counter(use.name for use in uses if use.build is not None)
    unread = {name for name, count in built.items() if count == holders[model.get_parameter(name)]}
    fast = model_state.copy_with(
        model, {n: torch.empty(0) if n in unread else dense(x) for n, x in leaves.items()}
    )
    paths = {layer: path for path, layer in model.named_modules()}
    packed: dict[nn.Module, Packed] = {}
    for name, layer, leaf, _, build in uses:
        if build is not None:
            copy = fast.get_submodule(paths[layer])
            packed[copy] = Packed(copy, name, leaf, build())
    for parent in list(fast.modules()):
        parent._modules.update({k: packed[c] for k, c in parent._modules.items() if c in packed})
    result: Any = packed.get(fast, fast)

    hooks = {
        site: activation
        for site, activation in activation_hooks(leaves).items()
        if _needs_tap(site, activation, leaves, uses, exact)
    }
    for layer in packed.values():
        layer.tapped = bool(hooks) and not hasattr(layer, "num_embeddings")
    images = any(isinstance(layer.kernel, Int8Convolution) for layer in packed.values())
    result.eval().requires_grad_(False)
    if hasattr(result, "save_pretrained"):
        result.save_pretrained = _refuse_saving
    if not hooks and not exact:
        fuse(result)
    if hooks or images:
        result.forward = _Forward(result, hooks, images)
    result._kernels = _listed(uses, paths)
    return result  # type: ignore[no-any-return]


def kernels(fast: nn.Module) -> Table:
    """The kernel of each compressed layer in a module that `sf.export.module` made."""
    if not isinstance(found := getattr(fast, "_kernels", None), Table):
        raise ValueError("this module did not come from sf.export.module. Pass what that returned.")
    return found


def plan(model: nn.Module, leaves: dict[str, Any]) -> Table:
    paths = {layer: path for path, layer in model.named_modules()}
    return _listed(list(_uses(model, leaves, {}, False)), paths)


def _uses(
    model: nn.Module, leaves: dict[str, Any], forced: Mapping[Selector, str], exact: bool
) -> Iterator[_Use]:
    compressed = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Compressed)}
    parts = partition(forced, meta_leaves(leaves), whole=False)
    wanted = {name: kernel for part, kernel in parts for name in part}
    rough = not exact and any(x.format and not x.activations for x in compressed.values())
    names = {leaf: name for name, leaf in model.named_parameters()}
    for layer in model.modules():
        for key, slot in layer.named_parameters(recurse=False):
            leaf = leaves[name := names[slot]]
            # A language model's head, left in float, would take a third of each token's time.
            if name not in compressed and not (
                rough and key == "weight" and type(layer) is nn.Linear and fits_bfloat16(leaf)
            ):
                continue
            leaf = leaf if name in compressed else Compressed(leaf, leaf.dtype)
            plain = key == "weight" and not (layer._forward_hooks or layer._forward_pre_hooks)
            found = candidates(layer, leaf) if plain else {DENSE: None}
            kernel = wanted.get(name) or next(k for k in found if not (exact and k in _ROUGH))
            if kernel not in found:
                raise ValueError(
                    f"{name!r}, {leaf}, cannot run on {kernel!r}. Choose among {format_names(found, 9)}."
                )
            yield _Use(name, layer, leaf, kernel, found[kernel])


def _listed(uses: list[_Use], paths: dict[nn.Module, str]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    for name, layer, leaf, kernel, _ in uses:
        rows[f"{paths[layer]}.weight" if name in rows else name] = {
            "layer": type(layer).__name__,
            "format": leaf.format.name if leaf.format else "float",
            "kernel": kernel,
        }
    return Table(rows, "Kernels")


def _refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise TypeError(
        "transformers cannot load these kernels. Use sf.export.huggingface(model, small, folder)."
    )


def _needs_tap(
    site: str, activation: Activation, leaves: dict[str, Any], uses: list[_Use], exact: bool
) -> bool:
    name, place = split_site(site, leaves)
    if place == "input":
        return any(use.name == name and use.build is None for use in uses)
    only_rounds = activation.mask is None and activation.threshold is None
    fine = (
        activation.format is not None
        and is_integer(activation.format)
        and activation.format.bits == 8
    )
    return exact or not (only_rounds and fine)


class _Forward:
    """A model's own `forward`, under the modes that its kernels and activations need."""

    def __init__(self, model: nn.Module, hooks: Mapping[str, Activation], images: bool) -> None:
        self.model, self.images, self.fused = model, images, vars(model).get("forward")
        self.hooks = {site: Rounding(activation) for site, activation in hooks.items()}

    @property
    def __signature__(self) -> inspect.Signature:  # transformers reads it
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.images:
            return self._tapped(*args, **kwargs)
        with _AnyStrides():
            out = self._tapped(*args, **kwargs)
        return map_tensors(Tensor.contiguous, out)

    def _tapped(self, *args: Any, **kwargs: Any) -> Any:
        model, forward = self.model, type(self.model).forward
        if self.fused is not None:
            return self.fused(*args, **kwargs)
        if not self.hooks:
            return forward(model, *args, **kwargs)
        layers = [m for m in model.modules() if isinstance(m, Packed) and m.tapped]
        weights = {
            **{layer.name: layer.marker for layer in layers},
            **dict(model.named_parameters()),
        }
        tap, swapping = Tap(weights, self.hooks), Swapping({x.marker: x.swapped for x in layers})
        tap.names.update({layer.marker: layer.name for layer in layers})  # tied ones share a name
        with swapping:
            return tap.run(forward, model, *args, **kwargs)


class _AnyStrides(TorchFunctionMode):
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
