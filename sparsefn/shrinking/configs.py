"""The config of a transformers model that was made narrower, and the model that it builds.

Which field holds which size differs between families. So the fields are guessed from their values,
and a guess is tested by building the model without weights.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsefn.models import huggingface
from sparsefn.models.pretrained import blank_model
from sparsefn.pruning.channels import Coupled

NO_DIGITS = str.maketrans("", "", "0123456789")
"""Layers of one kind have the same name without its digits."""

_WIDTH = re.compile(
    r"(?!.*(head|vocab|patch|image|kernel|chunk|position|window|group))"
    r"(.*(sizes?|dims?|rank|width|_mlp)|n_inner|n_embd|d_\w+)"
)
_EPSILON = re.compile(r"\w*norm\w*_eps(ilon)?")
_ABSENT: Any = object()


class _Field(NamedTuple):
    """A number in a config, or in one of its lists, and the values that it may need, likeliest first."""

    configs: list[Any]
    key: str
    options: list[Any]
    position: int | None = None

    def set(self, value: Any) -> None:
        if self.position is not None:
            numbers = list(getattr(self.configs[0], self.key))
            value = [*numbers[: self.position], value, *numbers[self.position + 1 :]]
        for config in self.configs:
            if value is _ABSENT:
                vars(config).pop(self.key, None)
            else:
                setattr(config, self.key, value)


@dataclass
class _Losses:
    """What every layer of one kind has lost alike, among the layers that one config describes.

    Attributes:
        widths: `(old size, new size, name of the weight)`.
        heads: `(old number, new number, name of the weight)`.
        growth: how much larger the mean square of the residual stream is.
    """

    widths: list[tuple[int, int, str]] = field(default_factory=list)
    heads: list[tuple[int, int, str]] = field(default_factory=list)
    growth: float = 1.0


def guess_config(model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]) -> None:
    """Sets the likeliest sizes in the config of `narrow`, for code that reads them as it runs."""
    for found in _fields(model, narrow, kept):
        found.set(found.options[0])


def fit_config(model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]) -> Any:
    """Corrects the guess, one field at a time.

    Returns the model that the config then builds, without weights, or None if its shapes are others.
    """
    fields, built = list(_fields(model, narrow, kept)), built_from_config(narrow)
    least, guess_builds = _misfits(built, narrow), built is not None
    for found in fields:
        best, *others = found.options
        for option in others:
            found.set(option)
            misfits = _misfits(other := built_from_config(narrow), narrow)
            # A width that shapes no tensor is something else with the same value.
            is_idle = misfits == least < math.inf and _is_old_width(found, option)
            if misfits < least or is_idle:
                best, least, built = option, misfits, other
        found.set(best)
    if least and guess_builds:  # it is nearer the truth, from which a later cut goes on
        guess_config(model, narrow, kept)
    return None if least else built


def restore_epsilons(model: nn.Module, narrow: nn.Module) -> None:
    """Gives the configs of `narrow` the epsilons that those of `model` have."""
    for path in _config_owners(model):
        old, new = (whole.get_submodule(path).config for whole in (model, narrow))
        vars(new).update({key: x for key, x in vars(old).items() if _EPSILON.fullmatch(key)})


def built_from_config(model: Any) -> Any:
    """The model that `from_pretrained` would fill, or None if the config builds none."""
    try:
        config = type(model.config).from_dict(model.config.to_dict())
        return blank_model(config, type(model))
    except Exception:  # a config or a constructor may check its sizes in any way
        return None


def _is_old_width(found: _Field, option: Any) -> bool:
    return option is found.options[-1] and not huggingface.HEAD_COUNT.fullmatch(found.key)


def _misfits(built: Any, narrow: nn.Module) -> float:
    """How far the lengths of all axes are from those that are wanted."""
    if built is None:
        return math.inf
    shapes = {name: leaf.shape for name, leaf in narrow.state_dict().items()}
    return sum(
        abs(ours - theirs)
        for name, leaf in built.state_dict().items()
        for ours, theirs in zip(shapes.get(name, ()), leaf.shape, strict=False)
    )


def _fields(
    model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]
) -> Iterator[_Field]:
    owners = _config_owners(model)
    for path, losses in _losses(model, narrow, kept).items():
        old = model.get_submodule(path).config
        held = (narrow.get_submodule(p).config for p, owner in owners.items() if owner == path)
        new = list({id(config): config for config in held}.values())
        values = dict(vars(old))
        if values.get("n_inner", 0) is None:  # GPT-2 leaves its default unsaid
            inner = 4 * values["n_embd"]
            yield _Field(new, "n_inner", _options("n_inner", inner, losses) or [inner])
        for key, value in values.items():
            if _EPSILON.fullmatch(key) and isinstance(value, float) and losses.growth != 1:
                yield _Field(new, key, [value * losses.growth])
            numbers = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
            for position, number in numbers:
                if type(number) is int and (options := _options(key, number, losses)):
                    yield _Field(new, key, options, position)
        if (losses.heads or losses.growth != 1) and (size := _unsaid_head_size(old)):
            yield _Field(new, "head_dim", [size, values.get("head_dim", _ABSENT)])


def _unsaid_head_size(config: Any) -> int | None:
    """Most families read `head_dim` if a config has it, even those whose configs do not declare it."""
    width, heads = (getattr(config, key, None) for key in ("hidden_size", "num_attention_heads"))
    is_unsaid = getattr(config, "head_dim", None) is None
    return width // heads if is_unsaid and width and type(heads) is int and heads else None


def _options(key: str, number: int, losses: _Losses) -> list[int]:
    side = key.partition("_")[0] if key.startswith(("encoder_", "decoder_")) else ""
    if huggingface.HEAD_COUNT.fullmatch(key):
        found = [
            (number * new // old, name) for old, new, name in losses.heads if number % old == 0
        ]
    elif _WIDTH.fullmatch(key):
        found = [(new, name) for old, new, name in losses.widths if old == number]
    else:
        return []
    counts = collections.Counter(size for size, name in found if side in name)
    return [*(size for size, _ in counts.most_common()), number] if counts else []


def _losses(
    model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]
) -> dict[str, _Losses]:
    """By the path of the outermost module that holds each config."""
    owners, smaller = _config_owners(model), dict(narrow.named_parameters())
    kinds: dict[tuple[str, tuple[int, ...]], set[Any]] = collections.defaultdict(set)
    for name, leaf in model.named_parameters():
        kinds[name.translate(NO_DIGITS), leaf.shape].add(smaller[name].shape)
    losses: dict[str, _Losses] = collections.defaultdict(_Losses)
    for group, flags in kept.items():
        left, by_head = int(flags.sum()), is_by_head(group)
        for cut in group.cuts:
            alike = kinds.get((cut.leaf.translate(NO_DIGITS), cut.shape), ())
            if len({shape[cut.axis] for shape in alike}) != 1:
                continue
            path = cut.leaf
            while path and path not in owners:
                path = path.rpartition(".")[0]
            if path not in owners:
                continue
            own = losses[owners[path]]
            if by_head:
                own.heads.append((group.number, left, cut.leaf))
                continue
            sizes = int((cut.units >= 0).sum()), int(cut.along(flags, False).sum())
            own.widths += [(*sizes, cut.leaf), (group.number, left, cut.leaf)]
            if group.residual and group.normed and len(cut.shape) == 1:
                own.growth = group.number / left
    return losses


def _config_owners(model: nn.Module) -> dict[str, str]:
    """For each module with a config, the outermost one that has the same, or that it was copied from."""
    owners: dict[str, str] = {}
    outermost: dict[str, Any] = {}
    for path, module in model.named_modules():
        if not hasattr(config := vars(module).get("config"), "to_dict"):
            continue
        for outer, held in outermost.items():
            is_inside = not outer or path.startswith(f"{outer}.")
            if held is config or (is_inside and type(held) is type(config)):
                owners[path] = outer
                break
        else:
            owners[path], outermost[path] = path, config
    return owners


def is_by_head(group: Coupled) -> bool:
    """Whether a unit is several channels of every layer, as a head is."""
    layers = [cut for cut in group.cuts if cut.role in ("writes", "reads")]
    return min(int((cut.units >= 0).sum()) for cut in layers) > group.number
