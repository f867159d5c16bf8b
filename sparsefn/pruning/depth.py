"""Removing whole layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from sparsefn.base.branching import any_member
from sparsefn.base.schedules import in_range
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names, require_range
from sparsefn.core.link import count_step, start_count
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed
from sparsefn.models.depth_settings import renumber
from sparsefn.models.module_names import select_modules
from sparsefn.models.state import copy_with
from sparsefn.torch_compat.modules import child_table

M = TypeVar("M", bound=nn.Module)


def drop_layers(model: M, layers: str | list[str]) -> M:
    """Makes a copy of a model without some of its layers.

    A transformers config is updated too: its depth, and its lists with an entry for each layer. To have
    the layers chosen and the rest refitted, use `sf.slim`.

    Args:
        model: the module to copy.
        layers: globs or "re:" patterns over the names of submodules. Each match must be an item of a
            `ModuleList` or a `Sequential`. Numbered ones close up.

    Returns:
        The smaller module. Take `sf.params` from it.

    >>> len(sf.drop_layers(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4))), "[13]"))
    2
    """
    smaller = copy_with(model, {})
    remove_layers(smaller, select_modules(smaller, layers, outermost=True))
    return smaller


def remove_layers(model: nn.Module, paths: Sequence[str]) -> None:
    """`drop_layers` in place, for paths in the model's order."""
    # From the last, so that closing up never renames a layer that is still to go.
    for name in reversed(paths):
        path, _, key = name.rpartition(".")
        parent = model.get_submodule(path)
        if not isinstance(parent, nn.ModuleList | nn.Sequential):
            raise ValueError(
                f"{name!r} is called by name in {type(parent).__name__}, which cannot run without "
                "it. Drop the whole block that a ModuleList or a Sequential holds."
            )
        keys = list(child_table(parent))
        renumber(model, path, [at for at, other in enumerate(keys) if other != key])
        if all(child.isdigit() for child in keys):
            del parent[keys.index(key)]
        else:
            delattr(parent, key)


@contextlib.contextmanager
def running_instead(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each of these modules calls its function in place of its own `forward`."""
    own = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, before in own.items():
            del vars(layer)["forward"]
            vars(layer).update({"forward": before} if before else {})


def skip_layers(
    model: nn.Module, layers: str | list[str], start: int = 0, end: int | None = None
) -> Transform:
    """Skips whole layers from some step of training on: each hands on its first argument.

    The link hooks `model` while it runs, so a step with it is not one compiled graph. `sf.finalize` ships
    the leaves of those layers empty, for `sf.drop_skipped`.

    Args:
        model: the module that the loss function runs.
        layers: globs or "re:" patterns over the names of its submodules.
        start: the applied updates before they are skipped.
        end: the applied updates after which they run again. None is never.

    Returns:
        A link, which goes after any quantizer.

    >>> model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    >>> tx, params = sf.skip_layers(model, "0"), sf.params(model)
    >>> tx.apply(lambda params: sf.call(model, params, {}, x)[0], tx.init(params))(params)
    tensor([1., 1.])
    """
    require_range(start, end)
    paths = select_modules(model, layers, outermost=True)

    @contextlib.contextmanager
    def context(state: State, seen: Leaves) -> Iterator[None]:
        active = in_range(state["step"], start, end)
        if any_member(active) and any_member(~active):
            raise ValueError("under vmap, skip_layers needs all members to be at the same step")
        skipped = [model.get_submodule(path) for path in paths if any_member(active)]
        with running_instead(dict.fromkeys(skipped, handed_on)):
            yield

    def finalize(
        leaves: dict[str, Compressed], state: State, partial: bool
    ) -> dict[str, Compressed]:
        if not partial and state["step"] < start and end is None:
            raise ValueError(
                f"{format_names(paths)} are not skipped yet. Train on, or pass partial=True."
            )
        gone = [n for n in leaves if n.startswith(tuple(f"{path}." for path in paths))]
        empty = {
            n: Compressed(torch.empty(0, dtype=leaves[n].dtype), leaves[n].dtype) for n in gone
        }
        return empty if in_range(state["step"], start, end) else {}

    return Transform(
        start_count,
        count_step,
        name="skip_layers",
        stage="skip",
        traits=Traits(passes_updates=True),
        context=context,
        oneshot=lambda params, state: {"step": state["step"].clamp(min=start)},
        finalize=finalize,
    )


def drop_skipped(model: M, small: dict[str, Any]) -> tuple[M, dict[str, Any]]:
    """Removes the layers that `sf.skip_layers` skipped, from a model and from its finalized tree.

    Args:
        model: the module that trained.
        small: what `sf.finalize` returned.

    Returns:
        A smaller copy of `model`, and `small` under that copy's names.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    >>> tx = sf.skip_layers(model, "0")
    >>> smaller, small = sf.drop_skipped(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> len(smaller), list(small)
    (1, ['0.weight', '0.bias'])
    """

    def is_empty(module: nn.Module, path: str) -> bool:
        names = [name for name, _ in module.named_parameters(path)]
        return bool(names) and all(0 in small[name].shape for name in names if name in small)

    paths = [path for path, module in model.named_modules() if path and is_empty(module, path)]
    if not paths:
        raise ValueError("no layer of this tree is empty. Finalize a chain with sf.skip_layers.")
    smaller, gone = drop_layers(model, paths), tuple(f"{path}." for path in paths)
    old = [name for name in model.state_dict() if not name.startswith(gone)]
    return smaller, {
        new: small[name]
        for name, new in zip(old, smaller.state_dict(), strict=True)
        if name in small
    }


def handed_on(*args: Any, **kwargs: Any) -> Any:
    """The first argument, however it is passed."""
    return next(iter((*args, *kwargs.values())))
