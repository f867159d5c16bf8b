"""Between modules and trees: taking tensors out, running on them, and putting them back."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.donated import require_not_donated
from sparsefn.base.frozen import marked_like
from sparsefn.base.sharding import gather_full, is_sharded, shard_like
from sparsefn.base.trees import Leaves, Tree, named
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.formats.compressed import Compressed, dense, require_finite_leaves
from sparsefn.models.attached import AFTER_COPY, reworking
from sparsefn.models.batch_norm import require_statistics
from sparsefn.models.isolation import own_tensors
from sparsefn.models.parametrized import (
    parametrized_weights,
    real_weight,
    weight_name,
    with_real_values,
)
from sparsefn.models.weight_norm import fill_empty_slices, fold_norms, norm_names
from sparsefn.models.weights import product_names
from sparsefn.torch_compat.memory import storage_id
from sparsefn.torch_compat.modules import cached_weights
from sparsefn.torch_compat.parametrizations import replace_with_parameter

M = TypeVar("M", bound=nn.Module)


def params(model: nn.Module) -> Leaves:
    """Copies a model's parameters into a dict, the tree that transforms work on.

    Under weight norm, spectral norm or `torch.nn.utils.prune`, the tensor that a layer rescales or masks
    is given the values of the real weight. The model computes the same from it.

    Args:
        model: any module. It is not changed, and shares no memory with the result.

    Returns:
        Plain tensors that need no gradient, named as in `model.named_parameters()`. A tied weight
        appears once.

    >>> list(sf.params(torch.nn.Linear(4, 2)))
    ['weight', 'bias']
    """
    own: Leaves = dict(model.named_parameters())
    leaves = {name: leaf.detach().clone() for name, leaf in own.items()}
    for name, found in parametrized_weights(model).items():
        if name not in own or own[name].is_meta or is_sharded(own[name]):
            continue
        if found.kind == "weight_norm":
            pair = [name.removesuffix(found.sources[-1]) + key for key in found.sources]
            leaves |= fold_norms({key: leaves[key] for key in pair if key in leaves})
        elif found.kind in ("prune", "spectral_norm") and _holders(model, own[name]) == 1:
            weight = real_weight(found, {})
            # Before its first step, the older spectral norm divides by a random number. After it,
            # the squared singular values sum to no more than about the rank.
            if found.kind == "prune" or weight.square().sum() <= 2 * min(weight.flatten(1).shape):
                leaves[name] = weight
    return marked_like(leaves, own)


def _holders(model: nn.Module, leaf: Tensor) -> int:
    return sum(own is leaf for m in model.modules() for own in m.parameters(recurse=False))


def buffers(model: nn.Module) -> Leaves:
    """Copies the buffers that belong in a checkpoint, such as BatchNorm's running statistics.

    Pass them through `sf.call` as you train, and then as `buffers=` to `sf.finalize`.

    Args:
        model: any module. It is not changed, and shares no memory with the result.

    Returns:
        The persistent buffers, named as in `model.named_buffers()`.

    >>> list(sf.buffers(torch.nn.BatchNorm1d(2)))
    ['running_mean', 'running_var', 'num_batches_tracked']
    """
    stored = set(persistent_tensors(model).values())
    return {name: leaf.detach().clone() for name, leaf in model.named_buffers() if leaf in stored}


def load_into(model: nn.Module, tree: Tree) -> None:
    """Copies the leaves of a tree into a module, in place. Nothing is written unless everything fits.

    A module holds only weights. Activations that the tree rounds to 8 bits or more run in floating
    point there. A tree that masks or thresholds activations, or rounds them to fewer bits, is refused:
    run it with `sf.apply` or `sf.export.module`.

    Args:
        model: the module to fill.
        tree: plain or compressed leaves for every parameter and persistent buffer. A tied weight may
            come under any of its names.

    >>> model = torch.nn.Linear(4, 2)
    >>> tx = sf.prune(sf.weights(model), 0.5)
    >>> sf.load_into(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> int((model.weight == 0).sum())
    4
    """
    given, slots = named(tree), persistent_tensors(model)
    filled = _filling(model, given, slots)
    _require_no_activations(given)
    if not reworking.isdisjoint(model.modules()):
        raise ValueError(
            "the model is attached to a chain that would add its adapters or factors to these weights "
            "again. Call handle.detach() first."
        )
    if empty := [name for name, slot in slots.items() if slot.is_meta]:
        raise ValueError(
            f"{format_names(empty)} have no memory. Call model.to_empty(device=...) first."
        )
    with torch.no_grad():
        _require_agreement_on_shared_memory(filled, given)
        for slot, name in filled.items():
            slot.copy_(shard_like(gather_full(dense(given[name])), slot))
    fill_empty_norms(model)
    for found in parametrized_weights(model).values():
        if found.key in cached_weights(found.layer):  # its hook renews it only at the next call
            setattr(found.layer, found.key, real_weight(found, {}))


@torch.no_grad()
def zero_masked_weights(model: nn.Module) -> None:
    """Zeros, in place, what `torch.nn.utils.prune` has masked. The model computes the same."""
    for found in parametrized_weights(model).values():
        source = found.layer.get_parameter(found.sources[-1])
        if found.kind == "prune" and _holders(model, source) == 1:
            source.copy_(found.compute())


@torch.no_grad()
def fill_empty_norms(model: nn.Module) -> None:
    """`fill_empty_slices` on the model's own parameters, in place."""
    own: Leaves = dict(model.named_parameters())
    for name, leaf in fill_empty_slices(own).items():
        if leaf is not own[name]:
            own[name].copy_(leaf)


def _runnable_norms(given: dict[str, Any], slots: Leaves) -> Leaves:
    """The leaves of weight norms as dense tensors, from which the layer computes no NaN."""
    names = [name for pair in norm_names(slots).items() for name in pair if name in given]
    return fill_empty_slices({name: gather_full(dense(given[name])) for name in names})


def by_own_name(model: nn.Module, tree: Tree, *, will_run: bool = True) -> dict[str, Any]:
    """The leaves of `tree`, checked against `model`, under the first name that it has for each.

    Buffers that the tree lacks are the model's. If the leaves `will_run`, that is refused where they
    were trained apart from the model's running statistics. So is NaN, and infinity in a statistic
    or a layer's weight. Other infinities may be meant, and a plain tensor cannot say so.
    """
    given, slots = named(tree), persistent_tensors(model)
    taken = {slots[name] for name in given if name in slots}
    borrowed = {n: b for n, b in model.named_buffers() if n in slots and b not in taken}
    filled = _filling(model, given | borrowed, slots)
    if will_run:
        require_finite_leaves(given | borrowed, slots.keys() - product_names(model))
        require_statistics(model, given)
    given |= borrowed
    own = (*model.named_parameters(), *model.named_buffers())
    return {name: given[filled[slot]] for name, slot in own if slot in filled}


def copy_with(model: M, leaves: Leaves) -> M:
    """A copy of `model`, attached to no chain, that holds `leaves` themselves, of any shapes."""
    swapped: dict[int, Any] = {
        id(slot): nn.Parameter(leaves[name], slot.requires_grad)
        for name, slot in model.named_parameters()
        if name in leaves
    }
    swapped |= {id(slot): leaves[name] for name, slot in model.named_buffers() if name in leaves}
    # A weight that a hook computed has a graph, and cannot be copied.
    for module in model.modules():
        cached = [x for x in cached_weights(module).values() if isinstance(x, Tensor)]
        swapped |= {id(weight): weight.detach() for weight in cached}
    steps: list[Callable[[], None]] = []
    copied = copy.deepcopy(model, {**swapped, AFTER_COPY: steps})
    for step in steps:
        step()
    return copied


def without_parametrizations(
    model: M, tree: Tree, *, keep_weight_norm: bool = False
) -> tuple[M, Tree]:
    """An equivalent model and tree for export, in which each layer holds its real weight as a parameter.

    If no layer computes its weight, they are `model` and `tree` themselves. `keep_weight_norm` is for a
    target that builds the model from its code again, with its weight norms.
    """
    if not parametrized_weights(model):
        return model, tree
    leaves = by_own_name(model, tree)
    runnable = leaves | _runnable_norms(leaves, persistent_tensors(model))
    plain = copy_with(model, {name: leaf.detach() for name, leaf in model.named_parameters()})
    first_name = {leaf: name for name, leaf in (*plain.named_parameters(), *plain.named_buffers())}
    for name, found in parametrized_weights(plain).items():
        own = (*found.layer.named_parameters(), *found.layer.named_buffers())
        sources = {key: first_name[leaf] for key, leaf in own if first_name.get(leaf) in leaves}
        source = leaves[sources[found.sources[-1]]]
        if keep_weight_norm and found.kind == "weight_norm":
            if isinstance(source, Compressed) and (source.format or source.activations):
                raise ValueError(
                    f"this export cannot quantize {name!r}, which is under weight norm. Leave it in "
                    f"float with sf.weights(model, exclude={name!r}), or export to ONNX."
                )
            leaves |= {n: runnable[n] for n in sources.values()}
            continue
        weight = real_weight(found, {key: dense(runnable[n]) for key, n in sources.items()})
        leaves[weight_name(name, found)] = with_real_values(name, source, weight)
        replace_with_parameter(found, weight)
    left = own_tensors(plain)
    kept = {first_name.get(leaf): name for name, leaf in left.items()} | {n: n for n in left}
    return plain, {kept[name]: leaf for name, leaf in leaves.items() if name in kept}


def _require_no_activations(leaves: dict[str, Any]) -> None:
    for name, leaf in leaves.items():
        for place, activation in getattr(leaf, "activations", {}).items():
            if activation.mask is not None:
                action = "masks"
            elif activation.threshold is not None:
                action = "thresholds"
            elif activation.format is not None and activation.format.bits < 8:
                action = f"rounds to {activation.format.name}"
            else:
                continue
            raise ValueError(
                f"{name!r} {action} its {place}, which a plain module cannot do, so the model "
                "would give other results. Run the tree with sf.apply or sf.export.module. To load "
                "the weights alone, pass sf.dense(small)."
            )


def _require_agreement_on_shared_memory(filled: dict[Tensor, str], given: dict[str, Any]) -> None:
    """Two parameters may be views of one storage, so that loading one would overwrite the other."""
    sharing = collections.defaultdict(list)
    for slot in filled:
        if type(slot) in (Tensor, nn.Parameter) and slot.layout == torch.strided and slot.numel():
            sharing[storage_id(slot)].append(slot)
    for slots in sharing.values():
        if len(slots) < 2:
            continue
        scratch = slots[0].untyped_storage().clone()
        views = {
            filled[x]: x.new_empty(0).set_(scratch, x.storage_offset(), x.shape, x.stride())
            for x in slots
        }
        for name, view in views.items():
            view.copy_(gather_full(dense(given[name])))
        for name, view in views.items():
            if not view.allclose(gather_full(dense(given[name])).to(view), 0, 0, equal_nan=True):
                others = [other for other in views if other != name]
                raise ValueError(
                    f"{name!r} shares memory with {format_names(others)} in the model, but they "
                    "differ in the tree. Give each its own memory before you load, as in "
                    "weight.data = weight.data.clone(), or run the tree with sf.apply."
                )


def persistent_tensors(model: nn.Module) -> Leaves:
    """The model's own tensors that belong in a checkpoint, under every name that each has."""
    return {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def _filling(model: nn.Module, given: dict[str, Any], slots: Leaves) -> dict[Tensor, str]:
    """For each of the model's tensors, the name of the leaf that fills it."""
    require_not_donated(given)
    filled: dict[Tensor, str] = {}
    for name, leaf in given.items():
        if not isinstance(leaf, Tensor | Compressed):
            raise ValueError(f"{name!r} is a {type(leaf).__name__}. Pass only the model's tensors.")
        twin = filled.setdefault(slots[name], name) if name in slots else name
        if twin != name and not torch.equal(dense(leaf), dense(given[twin])):
            raise ValueError(
                f"{name!r} and {twin!r} are tied in the model but differ in the tree. "
                "Pass only the one that you want."
            )
    needed = {name: slot for name, slot in slots.items() if name in given or slot not in filled}
    missing = [name for name in needed if name not in given]
    if missing and not any(isinstance(slots[name], nn.Parameter) for name in missing):
        raise ValueError(
            f"the tree lacks the buffers {format_names(missing)}. Pass the trained ones when you "
            "finalize: sf.finalize(tx, params, state, buffers=buffers), which start as "
            "sf.buffers(model)."
        )
    if problem := describe_mismatch(given, needed):
        raise ValueError(
            f"the tree does not fit this {type(model).__name__}: it {problem}. "
            + (
                "Remove the layers that it skips first, with sf.drop_skipped(model, small)."
                if any(0 in leaf.shape for leaf in given.values())
                else "Load it into the kind of model that it came from."
            )
        )
    return filled


class OwnHook:
    """A hook for one module. A copy of the module gets one that does nothing."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)

    def __reduce__(self) -> Any:
        return OwnHook, (_nothing,)


def _nothing(*_: Any) -> None:
    pass
