"""What ships was run: how far an export may be from the model, and which of its parts are to blame.

An export may add a quarter to the compression's own error, in each of the model's outputs:

    |export - float| <= 1.25 |apply - float| + 0.002 |float|
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.trees import Leaves, Tree, map_tensors, named
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.formats.format import step_size
from sparsefn.models.runner import Runner

Part = TypeVar("Part", bound=Hashable)
Variant = TypeVar("Variant")
Run = Callable[[Callable[..., Any]], Leaves]
"""Calls a version of the model on the examples, and returns its outputs by name."""

_SLACK, _FLOOR = 1.25, 0.002
# Shares of the allowed error. An export that equals `sf.apply` uses up to 0.8.
_AIM, _CAUTIOUS_AIM, _NEAR = 0.95, 0.88, 0.02
_MANY_ROWS, _MANY_VALUES = 8, 2**10  # of each output
_LEAST_PER_CHANNEL = 8  # with fewer values, a channel's size is chance
_SMALLEST_CHANNEL = 1e-3  # of the typical one. Below it a channel is dead, not small
_ALIKE = 0.3  # the cosine from which a compressed weight was made from the module's own


class Reference(NamedTuple):
    """The outputs of the float model and of `sf.apply` on the same examples."""

    exact: Leaves
    applied: Leaves

    @staticmethod
    def of(model: nn.Module, small: Tree, run: Run) -> Reference:
        """Runs `model` on its own weights and on `small`."""
        runners = Runner.of(model, _float_weights(model, small)), Runner.of(model, small)
        with torch.no_grad():
            return Reference(*(run(functools.partial(called, runner)) for runner in runners))

    def excesses(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        """For each output, its error over the error that is allowed. Up to 1 is right."""
        return {
            name: _excess(outputs.get(name), applied, self.exact.get(name))
            for name, applied in self.applied.items()
        }

    def excess(self, outputs: Mapping[str, Tensor]) -> float:
        return max(self.excesses(outputs).values(), default=0.0)

    def aim(self, small: Tree) -> float:
        """The share of the allowed error that an export may use here, and still keep it on other data.

        It is less if the examples are few, or if the float weights are a stand-in, as after training.
        """
        outputs = map(torch.atleast_1d, self.applied.values())
        is_few = any(len(x) < _MANY_ROWS or x.numel() < _MANY_VALUES for x in outputs)
        is_trained = any(isinstance(x, Compressed) and x.trained for x in named(small).values())
        return _CAUTIOUS_AIM if is_few or is_trained else _AIM

    def require(self, outputs: Mapping[str, Tensor], export: str, fix: str) -> None:
        """Raises unless every output is within the bound."""
        for name, excess in self.excesses(outputs).items():
            if excess > 1:
                how = f"has {excess:.2g} times the allowed error"
                how = "has another shape, or is not finite" if math.isinf(excess) else how
                raise ValueError(
                    f"{export} does not compute what sf.apply does: its output {name!r} {how}. {fix}."
                )


def with_margin(
    excess: Callable[[Variant], float], most_exact: Variant, aim: float
) -> Callable[[Variant], bool]:
    """Whether a variant of an export keeps to `Reference.aim`, given its `Reference.excess`.

    Where even the `most_exact` variant does not, it is enough to come near that one within the bound.
    """
    least = functools.cache(lambda: excess(most_exact))
    return lambda one: (found := excess(one)) <= aim or (found <= 1 and found <= least() + _NEAR)


def blamed(
    parts: Sequence[Part], passes: Callable[[frozenset[Part]], bool], trials: int = 32
) -> frozenset[Part] | None:
    """Few of the fast `parts` that must be made exact for an export to pass, or None if all are too few.

    Args:
        parts: neighbours are tried together, so put the likeliest culprits side by side.
        passes: builds and checks the export with the given parts made exact.
        trials: after so many, the parts that are still in doubt stay exact.
    """
    if passes(frozenset()):
        return frozenset()
    if not parts or not passes(exact := frozenset(parts)):
        return None
    doubtful = collections.deque(_halves(parts))
    for _ in range(trials):
        if not doubtful:
            break
        some = doubtful.popleft()
        if (fewer := exact.difference(some)) and passes(fewer):
            exact = fewer
        else:
            doubtful += _halves(some)
    return exact


def _halves(parts: Sequence[Part]) -> list[Sequence[Part]]:
    return [parts[: len(parts) // 2], parts[len(parts) // 2 :]] if len(parts) > 1 else []


def called(runner: Runner, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a runner as its model is called."""
    return runner.run((args, kwargs))


def _float_weights(model: nn.Module, small: Tree) -> Tree:
    """None for the module's own weights, or a stand-in if `small` was not made from those.

    A module that only gives the code is so far from any export that it would let all of them pass.
    """
    leaves, own = named(small), dict(model.named_parameters(remove_duplicate=False))
    compressed = {n: x for n, x in leaves.items() if isinstance(x, Compressed) and n in own}
    if not any(x.trained or not _resembles(x, own[name]) for name, x in compressed.items()):
        return None
    generator = torch.Generator().manual_seed(0)
    return {**dense(leaves), **{n: _dithered(x, generator) for n, x in compressed.items()}}


def _resembles(leaf: Compressed, own: Tensor) -> bool:
    if own.is_meta or own.shape != leaf.shape:
        return False
    ours, theirs = map_tensors(lambda x: x.detach().flatten().cpu().float(), (leaf.dense(), own))
    kept = theirs * (ours != 0)
    return bool(ours @ kept >= _ALIKE * ours.norm() * kept.norm())


def _dithered(leaf: Compressed, generator: torch.Generator) -> Tensor:
    """A weight that rounds to `leaf`: each code is moved by up to a quarter of a step.

    Half a step would overstate the error of a solver, and so allow the export too much.
    """
    weight = leaf.dense()
    if leaf.format is None or not leaf.grid:
        return weight
    tiles = leaf.layout.tile(weight, leaf.format.block)
    low, high = leaf.format.limits
    spacing = 1 if leaf.format.integer_bits else (high - low) / 2**leaf.format.bits
    noise = (torch.rand(tiles.shape, generator=generator) / 2 - 0.25).to(weight.device)
    step = step_size(leaf.format.expand_grid(leaf.grid))
    moved = leaf.layout.untile(tiles + noise * spacing * step, leaf.shape)
    return moved.to(weight.dtype).where(weight != 0, 0)


def _excess(found: Tensor | None, applied: Tensor, exact: Tensor | None) -> float:
    if found is None:
        return math.inf
    if exact is None or exact.shape != applied.shape:
        return 0.0  # the data decide the shape, as in a list of detections, so rows do not pair up
    if found.shape != applied.shape:
        return math.inf
    found, applied, exact = (x.detach().cpu() for x in (found, applied, exact))
    if not applied.is_floating_point():  # such as classes: a tie may fall either way
        wrong, allowed = (float((x != exact).sum()) for x in (found, applied))
        return wrong / (_SLACK * allowed + 1 + _FLOOR * exact.numel())
    # The model's own dtype rounds more than the floor allows, if it is a half-precision one.
    floor = max(_FLOOR, 2 * torch.finfo(applied.dtype).eps)
    finite = applied.isfinite() & exact.isfinite()
    found, applied, exact = (x.double().where(finite, 0) for x in (found, applied, exact))
    if not found.isfinite().all():
        return math.inf
    worst = 0.0
    for sizes in _channel_sizes(exact):
        error, own, whole = (
            float((x / sizes).norm()) for x in (found - exact, applied - exact, exact)
        )
        if error:
            worst = max(worst, error / (_SLACK * own + floor * whole or 1e-6))
    return worst


def _channel_sizes(output: Tensor) -> Iterator[Tensor | float]:
    """What to divide an output by: nothing, and each channel's size on the axes that may hold them."""
    yield 1.0
    for axis in {1, output.ndim - 1} if output.ndim > 1 and output.any() else ():
        if output.numel() >= _LEAST_PER_CHANNEL * output.shape[axis]:
            others = [at for at in range(output.ndim) if at != axis]
            sizes = output.square().mean(others, keepdim=True).sqrt()
            yield sizes.clamp(min=_SMALLEST_CHANNEL * float(sizes[sizes > 0].median()))
