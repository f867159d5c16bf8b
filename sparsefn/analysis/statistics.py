"""Statistics of activations over any number of batches, in memory that does not grow."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.analysis.arguments import Sides, model_calls, runner_for, sites_of
from sparsefn.base.chunking import CHUNK
from sparsefn.base.dtypes import upcast
from sparsefn.base.selectors import Selector
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import format_names, require_count
from sparsefn.models.site_selection import require_seen

STATISTICS = ("sparsity", "min", "max", "mean", "deviation", "histogram")


def activations(
    model: nn.Module,
    batches: Iterable[Any],
    where: Selector | None = None,
    *,
    tree: Tree = None,
    at: Sides = "both",
    axis: int | None = None,
    statistics: Collection[str] = STATISTICS,
    bins: int = 64,
    samples: int = 0,
) -> Table:
    """Gathers statistics of the inputs and outputs of layers, in constant memory.

    Args:
        model: the module, which runs in eval mode. Padding under an `attention_mask` is left out.
        batches: an iterable of the model's inputs, as for `sf.oneshot`. It is read once.
        where: a selector of weights. By default it is `sf.weights(model)`.
        tree: parameters, or what `sf.finalize` returned, to run in place of the model's own weights.
        at: "inputs", "outputs" or "both".
        axis: give each statistic for each index along this axis of the activation.
        statistics: any of "sparsity", "min", "max", "mean", "deviation" and "histogram". Fewer are faster.
        bins: the number of equal bins in a histogram, a multiple of 4. They span from minus to plus
            the row's `limit`, a power of two.
        samples: also keep this many values, drawn uniformly from all.

    Returns:
        A table with rows such as "fc.weight:input". Infinities and NaN are left out of the statistics,
        and counted under `not_finite`.

    >>> table = sf.analysis.activations(torch.nn.Linear(2, 1), [torch.tensor([[0.0, 3.0]])])
    >>> table["weight:input"]["sparsity"], table["weight:input"]["max"]
    (0.5, 3.0)
    """
    require_count("samples", samples)
    require_count("bins", bins, least=4)
    if bins % 4 or not set(statistics) <= set(STATISTICS):
        raise ValueError(
            f"bins must be a multiple of 4, and statistics among {format_names(STATISTICS, 9)}"
        )
    sites, runner = sites_of(model, where, at), runner_for(model, tree)
    tallies = {
        name: _RunningStatistics(name, axis, set(statistics), bins, samples) for name in sites
    }
    runner = runner.watching({sites[name]: tally.add for name, tally in tallies.items()})
    for call in model_calls(model, batches, "Watching activations"):
        runner.run(call)
    require_seen(
        [sites[n] for n, tally in tallies.items() if not tally.sums],
        dict(model.named_parameters()),
        "Pass batches that reach them",
    )
    return Table({name: tally.row() for name, tally in tallies.items()}, "Activations")


@dataclass
class _RunningStatistics:
    """One site's running sums, each with an entry for each index along the axis."""

    name: str
    axis: int | None
    wanted: set[str]
    bins: int
    samples: int
    sums: dict[str, Any] = field(default_factory=dict)
    size: int | None = None
    limit: float = 0.0
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def add(self, values: Tensor) -> Tensor:
        if not values.numel():
            return values
        rows = self._rows(upcast(values.detach()))
        step = max(1, 2 * CHUNK // rows[0].numel()) if rows.is_cpu else len(rows)
        for piece in rows.split(step):  # each is read once from memory, and then from the cache
            self._accumulate(piece)
        return values

    def row(self) -> dict[str, Any]:
        sums, count = self.sums, self.sums["count"]
        found: dict[str, Tensor] = {key: sums[key] for key in ("min", "max") if key in self.wanted}
        if "sparsity" in self.wanted:
            found = {"sparsity": 1 - sums["nonzero"] / count, **found}
        if "mean" in self.wanted:
            found["mean"] = sums["origin"] + sums["sum"] / count
        if "deviation" in self.wanted:
            found["deviation"] = (
                (sums["squares"] / count - (sums["sum"] / count) ** 2).clamp(min=0).sqrt()
            )
        found.update(
            {key: sums[key] for key in ("histogram", "samples", "not_finite") if key in sums}
        )
        row = {key: (x[0] if self.axis is None else x).tolist() for key, x in found.items()}
        return row | ({"limit": self.limit} if "histogram" in row else {})

    def _rows(self, values: Tensor) -> Tensor:
        """As `[before, axis, after]`."""
        if self.axis is None:
            flat = values.permute(values.dim_order()).flatten()
            return flat.view(-1, 1, math.gcd(len(flat), 2**14) if len(flat) > CHUNK else len(flat))
        if not -values.ndim <= self.axis < values.ndim:
            raise ValueError(
                f"{self.name!r} has no axis {self.axis}. Leave it out of the selector."
            )
        size = values.shape[self.axis]
        if self.size not in (None, size):
            raise ValueError(
                f"axis {self.axis} of {self.name!r} varies in length. Choose one that does not."
            )
        self.size = size
        return values.reshape(math.prod(values.shape[: self.axis]), size, -1)

    def _accumulate(self, rows: Tensor) -> None:
        rows = rows.transpose(0, 1).flatten(1)
        found: dict[str, Any] = {"count": rows.shape[1]}
        finite, sides = None, (rows, rows)
        if not math.isfinite(rows.sum()):
            finite = rows.isfinite()
            sides = rows.where(finite, math.inf), rows.where(finite, -math.inf)
            rows, found["not_finite"] = rows.where(finite, 0), (~finite).sum(1)
            found["count"] -= found["not_finite"]
        if self.wanted & {"min", "max", "histogram"}:
            low, high = sides[0].amin(1), sides[1].amax(1)
            self.sums["min"] = low.minimum(self.sums.get("min", low))
            self.sums["max"] = high.maximum(self.sums.get("max", high))
        if "sparsity" in self.wanted:
            found["nonzero"] = rows.sign().abs_().sum(1).double()  # faster than count_nonzero
        if self.wanted & {"mean", "deviation"}:
            # About a value near the mean, squares lose no digits.
            away = rows - self.sums.setdefault("origin", rows.mean(1))[:, None]
            away = away if finite is None else away * finite
            found["sum"], found["squares"] = away.sum(1).double(), away.mul_(away).sum(1).double()
        if "histogram" in self.wanted:
            found["histogram"] = self._histogram(
                rows, float(high.maximum(-low).max()), found.get("not_finite")
            )
        if self.samples:
            self._sample(rows, finite)
        for key, value in found.items():
            self.sums[key] = self.sums.get(key, 0) + value

    def _histogram(self, rows: Tensor, size: float, excess: Tensor | None) -> Tensor:
        limit = 2.0 ** math.frexp(max(size, 2.0**-100))[1]
        while self.limit < limit and "histogram" in self.sums:  # twice as wide: neighbours merge
            merged = self.sums["histogram"].view(len(rows), -1, 2).sum(2)
            self.sums["histogram"] = F.pad(merged, (self.bins // 4,) * 2)
            self.limit *= 2
        self.limit = max(self.limit, limit)
        index = (rows * (self.bins / 2 / self.limit)).floor_().clamp_(max=self.bins // 2 - 1).int()
        starts = torch.arange(len(rows), dtype=torch.int32, device=rows.device) * self.bins
        index.add_(starts[:, None] + self.bins // 2)
        counts = index.flatten().bincount(minlength=len(rows) * self.bins).view(-1, self.bins)
        if excess is not None:
            counts[:, self.bins // 2] -= excess
        return counts

    def _sample(self, rows: Tensor, finite: Tensor | None) -> None:
        """Reservoir sampling: each value gets a random key, and the lowest keys stay."""
        keys = torch.rand(rows.shape, generator=self.generator).to(rows.device)
        keys = keys if finite is None else keys.masked_fill(~finite, 2)
        if "keys" in self.sums:
            keys = torch.cat([self.sums["keys"], keys], 1)
            rows = torch.cat([self.sums["samples"], rows], 1)
        self.sums["keys"], at = keys.topk(min(self.samples, keys.shape[1]), largest=False)
        self.sums["samples"] = rows.gather(1, at)
