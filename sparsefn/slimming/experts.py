"""Choosing the experts whose removal changes their block's output least, and mending the router."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import Runner, leaf_loader
from sparsefn.oneshot.calibration import Calibration
from sparsefn.slimming.blueprints import twin
from sparsefn.slimming.mixtures import Mixture, find_mixtures, keep_experts
from sparsefn.slimming.recovery import Limits, recovered
from sparsefn.slimming.removal import count_of

_TOKENS_FOR_AN_EXPERT, _FEWEST_TOKENS = 128, 4096
_ROUNDS = 4
_NEVER = -1e4  # a logit that no router chooses, and that float16 holds
_ROUTER_STEPS, _ROUTER_RATE, _ROUTER_BATCHES = 48, 3e-2, 16


def without_experts(
    data: Calibration, amount: float, mends: bool
) -> tuple[nn.Module, dict[str, list[int]]]:
    """The model with so many fewer experts in each mixture, and by block the numbers of those.

    An expert's cost is measured by running its block without it, on the tokens that choose it. Those
    then go to their next choice, so an expert that another can stand in for is cheap.
    """
    found = find_mixtures(data.model)
    counts = kept_counts(data.model, amount)
    inputs, kept = _inputs(data, found), {}
    for path, mixture in progress(found.items(), "Choosing experts"):
        kept[path] = _chosen(mixture, inputs[path], counts[path])
    smaller = keep_experts(data.model, kept)
    for path, mixture in (
        progress(find_mixtures(smaller).items(), "Mending routers") if mends else ()
    ):
        _mend(mixture, found[path], inputs.pop(path))
    gone = {path: sorted({*range(found[path].count)} - {*kept[path]}) for path in kept}
    return smaller, gone


def kept_counts(model: nn.Module, amount: float) -> dict[str, int]:
    """How many experts each mixture keeps. Raises if so many cannot go."""
    return {path: _kept_count(path, one, amount) for path, one in find_mixtures(model).items()}


def _kept_count(path: str, mixture: Mixture, amount: float) -> int:
    """As many in each of the router's groups, and at least two."""
    count, groups = mixture.count, mixture.groups
    gone = groups * max(1, round(count_of(amount, count, "experts") / groups))
    if count - gone < 2 * groups:
        raise ValueError(
            f"{gone} of the {count} experts of {path!r} cannot go, as its router needs "
            f"{2 * groups} to choose among. The number says how many to remove."
        )
    return count - gone


def _inputs(data: Calibration, found: dict[str, Mixture]) -> dict[str, Tensor]:
    """For each mixture, a sample of its inputs as `[1, tokens, features]`."""
    rows: dict[str, list[Tensor]] = {path: [] for path in found}
    wanted = max(_FEWEST_TOKENS, _TOKENS_FOR_AN_EXPERT * max(one.count for one in found.values()))
    generator = torch.Generator().manual_seed(0)

    def keep(path: str, x: Tensor) -> None:
        order = torch.randperm(len(x), generator=generator, device="cpu")
        rows[path].append(x[order[: math.ceil(wanted / len(data.calls))].to(x.device)])

    with contextlib.ExitStack() as hooks:
        for path, mixture in found.items():
            hooks.enter_context(mixture.watching_inputs(functools.partial(keep, path)))
        for call in progress(data.calls, "Routing tokens"):
            data.runner().run(call)
    if idle := [path for path, own in rows.items() if not own]:
        raise ValueError(f"no batch reaches the experts of {idle[0]!r}. Pass batches that do.")
    return {path: torch.cat(own)[None] for path, own in rows.items()}


def _chosen(mixture: Mixture, x: Tensor, count: int) -> list[int]:
    """The experts to keep. They go in rounds, so that two alike do not both seem to be spare."""
    wanted, size = _output(mixture, x, []), mixture.count // mixture.groups
    gone: list[int] = []
    each = (mixture.count - count) // mixture.groups
    rounds = min(each, _ROUNDS)
    for done in range(1, rounds + 1):
        with _choices(mixture, x.shape[1]) as choices:
            errors = _errors(_output(mixture, x, gone), wanted)
        costs = {}
        for expert in sorted({*range(mixture.count)} - {*gone}):
            rows = (choices[0] == expert).any(1) if choices else torch.ones_like(errors).bool()
            without = _output(mixture, x[:, rows], [*gone, expert]) if rows.any() else wanted[rows]
            costs[expert] = float((_errors(without, wanted[rows]) - errors[rows]).sum())
        now = math.ceil(each * done / rounds) - len(gone) // mixture.groups
        ranked = sorted(costs, key=costs.__getitem__)
        for group in range(mixture.groups):
            gone += [expert for expert in ranked if expert // size == group][:now]
    return sorted({*range(mixture.count)} - {*gone})


def _output(mixture: Mixture, x: Tensor, gone: list[int], leaves: Leaves | None = None) -> Tensor:
    """The block's output by token, where the router never chooses the experts that are `gone`."""
    block, index = mixture.block, torch.tensor(gone, dtype=torch.int64, device=x.device)

    def barred(scores: Tensor) -> Tensor:
        return scores.index_fill(-1, index, _NEVER)

    load = leaf_loader(block, leaves or {})
    biases = {name: barred(load(name)) for name in mixture.biases}
    hooks = {f"{mixture.router}:output": barred} if gone else {}
    out = Runner(block, lambda name: biases.get(name, load(name)), hooks).run(((x,), {}))
    return upcast(next(iter(output_tensors(out).values()))).reshape(x.shape[1], -1)


def _errors(out: Tensor, wanted: Tensor) -> Tensor:
    return (out - wanted).square().sum(1)


@contextlib.contextmanager
def _choices(mixture: Mixture, tokens: int) -> Iterator[list[Tensor]]:
    """Collects each token's experts, if the block passes those on as transformers does."""
    found: list[Tensor] = []

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        found.extend(x for x in given if x.ndim == 2 and len(x) == tokens and x.dtype == torch.long)

    with mixture.experts.register_forward_pre_hook(note, with_kwargs=True):
        yield found


@torch.no_grad()
def _mend(smaller: Mixture, whole: Mixture, x: Tensor) -> None:
    """Fits the size of the routed output, and then the router, to the whole block's output.

    A router that does not renormalize its choices gives fewer experts more weight each.
    """
    own: Leaves = dict(smaller.block.named_parameters())
    silent = {name: torch.zeros_like(own[name]) for name in smaller.writers}
    rest = _output(smaller, x, [], silent)
    routed, wanted = _output(smaller, x, []) - rest, _output(whole, x, []) - rest
    gain = ((routed * wanted).sum() / routed.square().sum()).nan_to_num(1.0).clamp(0.1, 10)
    for name in smaller.writers:
        own[name].mul_(gain)
    if x.shape[1] < _ROUTER_BATCHES:
        return
    data = Calibration.of(_First(whole.block), x.chunk(_ROUTER_BATCHES, 1), {})
    limits, router = Limits(steps=_ROUTER_STEPS), f"block.{smaller.router}"
    result = recovered(_First(smaller.block), data, limits, _ROUTER_RATE, router, title=None)
    own[smaller.router].copy_(result.model.get_parameter(router))


class _First(nn.Module):
    """A block without the scores that some return too, whose number differs."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = twin(block)

    def forward(self, x: Tensor) -> Tensor:
        return next(iter(output_tensors(self.block(x)).values()))
