"""Sharing a cut in parameters, FLOPs or time among groups of channels, where it costs least.

Each group can shrink in steps. Steps are taken in the order of their cost over what they save, until
the target is met. It is all tensor arithmetic, so that a compiled training step can do it too.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.schedules import as_float64
from sparsefn.base.trees import Leaves
from sparsefn.models import huggingface
from sparsefn.pruning.budgets import Budget, Overall
from sparsefn.pruning.channels import Channels, Coupled, Kept
from sparsefn.pruning.timeline import Sparsity
from sparsefn.pruning.usage import Usage, seconds_of, usage_of

Ladder = list[dict[str, int]]
"""The sizes that some groups can take together, as the units that each has lost. It starts at none."""

_MULTIPLES = ((1024, 64), (64, 16), (32, 8), (16, 4))  # for a group of at least so many channels
_PRICINGS = 3  # a step saves less once its neighbours are narrower
_TIMED = (0.3, 0.6, 1.0)  # of each ladder's length
_NO_DIGITS = str.maketrans("", "", "0123456789")
_AFTER_FIRST_INDEX = re.compile(r"(?<=\d)\..*")


@dataclass(frozen=True)
class Allocation:
    """The steps by which the groups can shrink, and what they save.

    Attributes:
        numbers: the units of each group.
        steps: for each ladder, the units that each of its steps removes, as `[steps, groups]`.
        usage: what the groups' sizes save.
        measured: where that is only a prediction, pairs of it and of what was measured, both rising.
    """

    numbers: dict[str, int]
    steps: list[Tensor]
    usage: Usage
    measured: Tensor | None

    @property
    def most_lost(self) -> dict[str, int]:
        return dict(zip(self.numbers, torch.cat(self.steps).sum(0).long().tolist(), strict=True))

    @property
    def most_saved(self) -> float:
        if self.measured is not None:
            return float(self.measured[1, -1])
        return float(self.usage.saved(torch.cat(self.steps).sum(0) / self._sizes))

    def lost(self, costs: Leaves, level: Tensor) -> Leaves:
        """The units that each group loses to save `level`, from its costs in rising order."""
        target = level.cpu() if self.measured is None else _predicted(self.measured, level.cpu())
        longest, steps = max(self.numbers.values()), torch.cat(self.steps)
        sums = torch.stack(
            [
                F.pad(costs[name].cpu().double().cumsum(0), (1, longest - number))
                for name, number in self.numbers.items()
            ]
        )

        def cost_of(lost: Tensor) -> Tensor:
            return sums.gather(1, lost.long().T).sum(0)

        paid = [cost_of(F.pad(ladder, (0, 0, 1, 0)).cumsum(0)).diff() for ladder in self.steps]
        ladders = torch.cat([torch.full_like(one, at) for at, one in enumerate(paid)])
        lost = torch.zeros_like(self._sizes)
        for _ in range(_PRICINGS):
            prices = self.usage.slopes(lost / self._sizes / 2) / self._sizes
            rates = [
                (cost / (ladder @ prices).clamp(min=1e-12)).cummax(0).values
                for cost, ladder in zip(paid, self.steps, strict=True)
            ]
            order = torch.cat(rates).argsort(stable=True)
            lost, last, _ = self._walk(steps[order], target)
        # The last step may be a large one that overshoots, where other ladders have smaller ones.
        ladders, places = ladders[order], torch.arange(len(order), device="cpu")
        is_allowed = (ladders != ladders.gather(0, last)) | (places < last)
        other, _, is_enough = self._walk(steps[order] * is_allowed[:, None], target)
        both = cost_of(torch.stack([lost, other]))
        lost = torch.where(is_enough & (both[1] < both[0]), other, lost)
        return dict(zip(self.numbers, lost.unbind(), strict=True))

    def _walk(self, steps: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the fewest first steps that meet `target` remove, the last of them, and if any do."""
        lost = F.pad(steps, (0, 0, 1, 0)).cumsum(0)
        short = (self.usage.saved(lost / self._sizes) < target - 1e-9).sum()[None]
        count = short.clamp(max=len(steps))
        return lost.index_select(0, count)[0], (count - 1).clamp(min=0), short == count

    @property
    def _sizes(self) -> Tensor:
        return torch.stack([as_float64(number) for number in self.numbers.values()])


def allocation_for(
    budget: Budget, where: object, groups: Mapping[str, Coupled] | None, target: object
) -> Allocation | None:
    """What a budget for the whole model needs to share `target` among `groups`. None for any other."""
    if (settings := budget.overall) is None or groups is None or not isinstance(where, Channels):
        return None
    if not isinstance(target, Sparsity):
        raise ValueError(
            f"a budget in {settings.resource} takes one sparsity, the share of the whole model's. "
            "Leave groups out with sf.channels(model, example, exclude=...)."
        )
    is_timed = settings.resource == "latency"
    if is_timed and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            "each rank would measure another latency, and remove other channels. "
            "Use sf.budgets.flops(), or prune in one process."
        )
    ladders = [ladder for ladder in _ladders(settings, where, groups) if len(ladder) > 1]
    tables = [[[rung.get(name, 0) for name in groups] for rung in ladder] for ladder in ladders]
    steps = [torch.tensor(one, dtype=torch.float64, device="cpu").diff(dim=0) for one in tables]
    usage = usage_of(settings.resource, where)
    measured = _measured(where, ladders, usage) if is_timed and ladders else None
    numbers = {name: group.number for name, group in groups.items()}
    allocation = Allocation(numbers, steps, usage, measured)
    most = allocation.most_saved if steps else 0.0
    if not steps or (isinstance(target.final, int | float) and target.final > most + 1e-9):
        alike = ", pass alike=False" if _keeps_alike(settings, where) else ""
        raise ValueError(
            f"a sparsity of {target.final} is out of reach: these groups can save at most {most:.3g} "
            f"of the model's {settings.resource}. Lower it, give sf.channels more layers{alike}, or "
            f"allow more with sf.budgets.{settings.resource}(cap=..., multiple=...)."
        )
    return allocation


def relative_costs(scores: Tensor) -> Tensor:
    """Costs in rising order, for scores that do not compare between groups (Lee et al., 2021).

    Each unit costs its share of the squared scores that are left when it goes.
    """
    squares = scores.double().clamp(min=0).square().sort().values
    return squares / squares.flip(0).cumsum(0).flip(0).clamp(min=1e-300)


def _keeps_alike(settings: Overall, channels: Channels) -> bool:
    is_pretrained = huggingface.is_pretrained_model(channels.narrowing.model)
    return is_pretrained if settings.alike is None else settings.alike


def _ladders(settings: Overall, channels: Channels, groups: Mapping[str, Coupled]) -> list[Ladder]:
    """One for each set of groups that shrink in step."""

    def ladder_of(names: Iterable[str]) -> Ladder:
        return _ladder({name: groups[name] for name in names}, settings)

    def ladders_by(key: Callable[[str], Hashable], names: Iterable[str]) -> list[Ladder]:
        alike = collections.defaultdict(list)
        for name in names:
            alike[key(name)].append(name)
        return [ladder_of(some) for some in alike.values()]

    def is_described(rung: dict[str, int]) -> bool:
        return channels.narrowing.is_described(_kept(channels, rung))

    def described(ladder: Ladder) -> Ladder:
        """A config takes any number of channels or none, and may take only some numbers of heads."""
        if all(_width(groups[name]) == 1 and not groups[name].residual for name in ladder[0]):
            return ladder if all(map(is_described, ladder[1:2])) else ladder[:1]
        return [ladder[0], *filter(is_described, ladder[1:])]

    if not _keeps_alike(settings, channels):
        return [ladder_of([name]) for name in groups]
    ladders = ladders_by(lambda name: (name.translate(_NO_DIGITS), groups[name].number), groups)
    if not huggingface.is_pretrained_model(channels.narrowing.model):
        return ladders
    ladders = [described(ladder) for ladder in ladders]
    # One entry of a config may size several kinds, as it does those of a ResNet's stage.
    stuck = _stuck(ladders)
    if any(groups[name].residual for ladder in ladders for rung in ladder[1:2] for name in rung):
        # The widths of the stream were checked beside the present number of heads.
        ladders = [one for one in ladders if all(_width(groups[name]) == 1 for name in one[0])]
    stages = [described(one) for one in ladders_by(lambda n: _AFTER_FIRST_INDEX.sub("", n), stuck)]
    rest = [described(ladder_of(names))] if (names := _stuck(stages)) else []
    return [*ladders, *stages, *rest]


def _stuck(ladders: list[Ladder]) -> list[str]:
    """The groups whose ladders have no step."""
    return [name for ladder in ladders if len(ladder) == 1 for name in ladder[0]]


def _ladder(groups: Mapping[str, Coupled], settings: Overall) -> Ladder:
    """The sizes at which all keep the same share, and each a multiple of what its kernels like."""
    common = math.gcd(*(group.number for group in groups.values()))
    strides = [
        (multiple := _multiple(group, settings)) // math.gcd(multiple, group.number // common)
        for group in groups.values()
    ]
    stride = math.lcm(*strides)
    sizes = [
        size for size in range(stride, common, stride) if 1 - size / common <= settings.cap + 1e-9
    ]
    return [
        {name: group.number // common * (common - size) for name, group in groups.items()}
        for size in [common, *reversed(sizes)]
    ]


def _multiple(group: Coupled, settings: Overall) -> int:
    """In units."""
    width, own = _width(group), group.pattern.multiple
    liked = next((one for least, one in _MULTIPLES if group.number * width >= least), 1)
    channels = settings.multiple or (liked if own == 1 else 1)
    return math.lcm(own, channels // math.gcd(channels, width))


def _width(group: Coupled) -> int:
    """The channels in a unit, in the layer where it has the fewest."""
    layers = (cut.units[cut.units >= 0] for cut in group.cuts if cut.role in ("writes", "reads"))
    return min(len(units) // len(units.unique()) for units in layers)


def _kept(channels: Channels, rung: Mapping[str, int]) -> Kept:
    groups = {channels.groups[name]: lost for name, lost in rung.items()}
    return {one: torch.arange(one.number, device="cpu") >= lost for one, lost in groups.items()}


def _measured(channels: Channels, ladders: list[Ladder], usage: Usage) -> Tensor:
    """The time that a few narrower models were predicted to save, and what they do save."""
    rungs = [
        {name: lost for one in ladders for name, lost in one[round(depth * (len(one) - 1))].items()}
        for depth in _TIMED
    ]
    model, cut, _ = channels.narrowing
    models = [model, *(cut(_kept(channels, rung)) for rung in rungs)]
    seconds = usage.amounts.new_tensor(seconds_of(models, channels.example))
    groups = channels.groups.items()
    shares = [[rung.get(name, 0) / one.number for name, one in groups] for rung in [{}, *rungs]]
    predicted = usage.saved(usage.amounts.new_tensor(shares)).clamp(min=0)
    return torch.stack([predicted, (1 - seconds / seconds[0]).cummax(0).values])


def _predicted(measured: Tensor, saved: Tensor) -> Tensor:
    """The prediction at which so much is really saved, by linear interpolation."""
    predicted, found = measured
    along = ((saved - found[:-1]) / found.diff().clamp(min=1e-9)).clamp(0, 1)
    return torch.dot(along, predicted.diff())
