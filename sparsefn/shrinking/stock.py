"""Turning a narrower model of transformers into the very one that its config builds.

Otherwise `from_pretrained` could load the same tensors and compute something else: a family may
derive a scale from a width, as Gemma does for its embedding and T5 for its logits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import Leaves
from sparsefn.pruning.channels import Coupled
from sparsefn.shrinking import norms
from sparsefn.shrinking.configs import built_from_config, fit_config, restore_epsilons
from sparsefn.shrinking.cutting import cut_channels, runnable
from sparsefn.shrinking.trials import difference, outputs_on
from sparsefn.torch_compat.modules import replace_modules


class _Change(NamedTuple):
    """An attribute of a module, and the value that the new config gives it."""

    module: nn.Module
    key: str
    value: Any


def is_described(model: nn.Module, kept: Mapping[Coupled, Tensor]) -> bool:
    """Whether a config describes the model that has only these units. No weight is copied."""
    shapes = {n: x.to("meta") for n, x in (*model.named_parameters(), *model.named_buffers())}
    kept = {group: runnable(model, group, flags.cpu()) for group, flags in kept.items()}
    return fit_config(model, cut_channels(model, shapes, kept), kept) is not None


def make_stock(
    model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor], example: Any
) -> None:
    """Changes `narrow` in place, if a config can describe its shapes."""
    if (built := fit_config(model, narrow, kept)) is None:
        return
    original = built_from_config(model)  # None if an earlier cut left a config that builds nothing
    _unpad_norms(narrow, built, example)
    changes = _changes(model, narrow, original, built)
    if epsilons := [c for c in changes if c.key == norms.epsilon_name(c.module)]:
        _share_epsilon(model, narrow, original or built, epsilons, example)
    if others := [change for change in changes if change not in epsilons]:
        _apply_keeping_outputs(narrow, others, example)


def _unpad_norms(narrow: nn.Module, built: nn.Module, example: Any) -> None:
    blanks = dict(built.named_modules())
    padded = {m: blanks[n] for n, m in narrow.named_modules() if isinstance(m, norms.PaddedNorm)}
    if not padded:
        return
    inputs: dict[nn.Module, Tensor] = {}
    _run_with_hooks(narrow, example, padded, inputs.__setitem__)
    replace_modules(narrow, {m: norms.unpadded(m, padded[m], inputs.get(m)) for m in padded})


def _share_epsilon(
    model: nn.Module, narrow: nn.Module, original: nn.Module, changes: list[_Change], example: Any
) -> None:
    """A config has one epsilon, also for norms that lost no channel, such as those of queries.

    So either those take the larger one, or the narrower norms keep the old: whichever moves less.
    """
    expected = outputs_on(narrow, {}, example)

    def moved_by(changes: list[_Change]) -> float:
        _apply(changes)
        found = outputs_on(narrow, {}, example)
        pairs = ((found[name], x) for name, x in expected.items() if x.is_floating_point())
        return sum(float(upcast(a - b).norm()) for a, b in pairs if a.shape == b.shape)

    old = dict(original.named_modules())
    keys = {
        module: (key, old[path])
        for path, module in narrow.named_modules()
        if (key := norms.epsilon_name(module)) and hasattr(old.get(path), key)
    }
    with_larger = moved_by(changes)
    undo = [_Change(m, key, getattr(m, key)) for m, (key, _) in keys.items()]
    if (
        moved_by([_Change(m, key, getattr(was, key)) for m, (key, was) in keys.items()])
        < with_larger
    ):
        restore_epsilons(model, narrow)
    else:
        _apply(undo)


def _apply_keeping_outputs(narrow: nn.Module, changes: list[_Change], example: Any) -> None:
    """Where the changes rescale embeddings or logits, the weights make up for it."""
    expected, head_before, _ = _run_to_head(narrow, example)
    before = _embedding_scales(narrow)
    _apply(changes)
    for weight, scale in _embedding_scales(narrow).items():
        weight.detach().mul_(before[weight] / scale)
    found, head_after, last_norm = _run_to_head(narrow, example)
    if difference(found, expected) and head_after and last_norm:
        _scale_outputs(last_norm, head_before / head_after)
        found = outputs_on(narrow, {}, example)
    if problem := difference(found, expected):
        raise ValueError(
            f"the smaller model would not load as it is: as its config builds it, {problem}. "
            f"{type(narrow).__name__} derives a number from a size that was cut, among "
            f"{sorted({change.key for change in changes})}. Leave out residual=True, or keep to "
            "the MLPs with sf.channels(model, example, include='*mlp*')."
        )


def _changes(
    model: nn.Module, narrow: nn.Module, original: nn.Module | None, built: nn.Module
) -> list[_Change]:
    """The numbers in which `narrow` differs from `built`, but for those that the user has set."""
    theirs, old, new = (
        {path: _numbers(module) for path, module in whole.named_modules()} if whole else {}
        for whole in (model, original, built)
    )
    changes = []
    for path, module in narrow.named_modules():
        given, was, wanted = (numbers.get(path, {}) for numbers in (theirs, old, new))
        now = _numbers(module)
        for key in now.keys() & wanted.keys():
            # A buffer may be rounded to the model's dtype, so it counts only if the config moves it.
            is_stock = was.get(key) != wanted[key] or given.get(key) == was.get(key)
            if is_stock and now[key] != wanted[key]:
                changes.append(_Change(module, key, wanted[key]))
    return changes


def _numbers(module: nn.Module) -> dict[str, Any]:
    """A module's own sizes and scales. A scale may be a buffer that no file holds."""
    numbers = {k: v for k, v in vars(module).items() if type(v) in (int, float)}
    for key, buffer in module.named_buffers(recurse=False):
        if buffer.ndim == 0 and not buffer.is_meta and key not in module.state_dict():
            numbers[key] = buffer.item()
    return numbers


def _apply(changes: list[_Change]) -> None:
    for module, key, value in changes:
        held = getattr(module, key)
        setattr(module, key, held.new_tensor(value) if isinstance(held, Tensor) else value)


def _embedding_scales(model: nn.Module) -> dict[Tensor, float]:
    """The factor of each embedding that has one. The embedding holds it, or else its parent."""
    scales = {}
    for module in model.modules():
        embedding = getattr(module, "embed_tokens", module)
        if isinstance(embedding, nn.Embedding) and getattr(module, "embed_scale", None):
            scale = torch.as_tensor(module.embed_scale).to(embedding.weight.dtype)
            scales[embedding.weight] = float(scale)
    return scales


def _run_to_head(narrow: Any, example: Any) -> tuple[Leaves, float, nn.Module | None]:
    """The outputs, the size of the head's product, and the last norm that ran before the head."""
    head, called, sizes = narrow.get_output_embeddings(), [], []

    def note(module: Any, x: Tensor) -> None:
        if module is head:
            sizes.append(float(upcast(x).norm() * upcast(module.weight).norm()))
        elif not sizes:
            called.append(module)

    watched = [m for m in narrow.modules() if m is head or norms.epsilon_name(m)]
    outputs = _run_with_hooks(narrow, example, watched, note)
    return outputs, sizes[-1] if sizes else 0.0, called[-1] if called else None


def _run_with_hooks(
    model: nn.Module,
    example: Any,
    modules: Iterable[nn.Module],
    note: Callable[[nn.Module, Tensor], None],
) -> Leaves:
    """Runs the model, and gives `note` the input of each of these modules."""

    def hook(module: nn.Module, args: Any) -> None:
        if args:
            note(module, args[0])

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        return outputs_on(model, {}, example)


def _scale_outputs(module: Any, factor: float) -> None:
    if norm := norms.norm_of(module):
        norms.scale_gain(module, norm, factor)
        if getattr(module, "bias", None) is not None:
            module.bias.detach().mul_(factor)
