"""Solvers: how `sf.oneshot` chooses masks, weights and scales from calibration data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from torch import Tensor

from sparsefn.base.validation import require_within, takes_arguments
from sparsefn.solving import refit as refitting
from sparsefn.solving import rescaling
from sparsefn.solving.gptq import solve_gptq
from sparsefn.solving.problem import Goal, Solution, Statistics
from sparsefn.solving.sparsegpt import solve_sparsegpt
from sparsefn.solving.wanda import solve_wanda

__all__ = [
    "Goal",
    "Reparametrization",
    "Rescaling",
    "Rotation",
    "Solution",
    "Solver",
    "Statistics",
    "awq",
    "equalize",
    "gptq",
    "nearest",
    "refit",
    "rotate",
    "smoothquant",
    "sparsegpt",
    "wanda",
]

Need = Literal["prune", "quantize", "quantize_activations"]

_EFFORTS = {
    "fast": refitting.Effort(choosing=4, fitting=2, polishing=0),
    "default": refitting.Effort(choosing=16, fitting=4, polishing=2),
    "thorough": refitting.Effort(choosing=32, fitting=6, polishing=3),
}


@dataclass(frozen=True)
class Solver:
    """How `sf.oneshot` compresses one layer, given the statistics of its input.

    Attributes:
        name: what error messages call it.
        solve: a pure function `(weight, statistics, goal) -> Solution`, where `weight` is a stack
            `[matrices, outputs, inputs]`. None leaves all choices to the links.
        needs: what the chain must do for this solver to make sense: any of "prune", "quantize" and
            "quantize_activations".
        chooses_masks: whether it chooses masks. If not, the pruners do, and it finds them in `goal.held`.
        follows_dense: run the dense model alongside, which gives the statistics a `drift`.
        evens_rows: let no row of the input count for much more than a typical one.
        generates: have a language model write this many times the batches' tokens, as more data.
        equalizes: run `equalize` first on a causal language model, if its activations are rounded to
            integers or to 4-bit floats.
        weighs_outputs: give the statistics an `output_hessian`, from backward passes on this many
            times the tokens that were generated.
        distills: afterwards train a language model's scales, norms and unrounded weights on its KL
            divergence from the dense one. Codes and masks stay. Streaming leaves this out.
        removes_units: choose whole channels and heads by what they cost the layers that read them.
            If it `equalizes`, those layers and their biases may change though no link selects them.

    >>> def by_input_energy(weight, statistics, goal):
    ...     energy = statistics.gram.diagonal(dim1=1, dim2=2)[:, None]
    ...     return goal.nearest(weight, goal.select(weight * energy))
    >>> solver = sf.solvers.Solver("energy", by_input_energy, chooses_masks=True)
    """

    name: str
    solve: Callable[[Tensor, Statistics, Goal], Solution] | None = None
    needs: tuple[Need, ...] = ()
    chooses_masks: bool = False
    follows_dense: bool = False
    evens_rows: bool = False
    generates: float = 0
    equalizes: bool = field(default=False, repr=False)
    weighs_outputs: float = field(default=0, repr=False)
    distills: bool = field(default=False, repr=False)
    removes_units: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (self.solve is None or callable(self.solve)):
            raise TypeError("a solver takes its name and then its function: Solver('mine', solve)")
        if self.solve and not takes_arguments(self.solve, 3):
            raise TypeError(f"the solver {self.name} must take (weight, statistics, goal)")
        if not set(self.needs) <= set(get_args(Need)):
            raise ValueError(f"needs is a tuple of any of {get_args(Need)}, not {self.needs!r}")


class Reparametrization:
    """A stage before solving: other weights for the same function, which are easier to compress.

    `Rescaling` and `Rotation` are the two kinds. Pass one to `sf.oneshot` as `solver=`.

    Attributes:
        name: what error messages call it.
        then: the solver that runs afterwards, or another stage.
        needs: as in `Solver`, for this stage and `then` together.

    >>> isinstance(sf.solvers.rotate(then=sf.solvers.awq()), sf.solvers.Reparametrization)
    True
    """

    name: str
    then: Solver | Reparametrization
    needs: tuple[Need, ...]

    @property
    def generates(self) -> float:
        """That of `then`."""
        return self.then.generates

    @property
    def chooses_masks(self) -> bool:
        """Whether `then` does."""
        return self.then.chooses_masks

    @property
    def solve(self) -> Callable[[Tensor, Statistics, Goal], Solution] | None:
        """That of `then`."""
        return self.then.solve


@dataclass(frozen=True)
class Rescaling(Reparametrization):
    """A stage before solving, which rescales the inputs of layers and their weights the other way.

    The model computes the same function afterwards. Pass it to `sf.oneshot` as `solver=`.

    Attributes:
        name: what error messages call it.
        factors: `(weights, statistics, goals) -> factors`, for the layers that share one input.
            Each input feature is divided by its factor, and its weights are multiplied by it.
        then: the solver that runs on the rescaled model.
        needs: as in `Solver`, for this stage and `then` together.
        sampled: a few samples of the batches are enough for `factors`.

    >>> def mean_sizes(weights, statistics, goals):
    ...     return statistics.sizes[0, 0].clamp(min=1e-4)
    >>> solver = sf.solvers.Rescaling("by mean size", mean_sizes, sf.solvers.gptq())
    """

    name: str
    factors: Callable[[list[Tensor], Statistics, list[Goal]], Tensor]
    then: Solver
    needs: tuple[Need, ...] = ()
    sampled: bool = False

    def __post_init__(self) -> None:
        _require_plain(self.then)


@dataclass(frozen=True)
class Rotation(Reparametrization):
    """A stage before solving, which rotates the residual stream and the values of each attention head.

    The model computes the same function afterwards. `rotate` makes one.

    Attributes:
        name: what error messages call it.
        then: the solver, or the rescaling, that runs on the rotated model.
        needs: as in `Solver`, for this stage and `then` together.

    >>> sf.solvers.rotate(then=sf.solvers.gptq()).name
    'rotate, gptq'
    """

    name: str
    then: Solver | Rescaling
    needs: tuple[Need, ...] = ()


def refit(
    effort: Literal["fast", "default", "thorough"] = "default", *, equalizes: bool = True
) -> Solver:
    """Fits each layer to give the dense model's output from the compressed model's input.

    This is the default. It refits the weight by least squares, prunes it by ADMM (Boza, 2024), and
    rounds it by GPTQ's sweep on searched scales. Whole channels and heads go by what they cost
    once the layers that read them are refitted.

    Args:
        effort: "fast" does not run the dense model. "thorough" iterates longer. With it a language
            model writes more calibration text, and has its scales and norms trained end to end.
        equalizes: as in `Solver`. With False, no leaf changes that the chain does not select, unless
            the effort is "thorough".

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx, solver = sf.prune("*", 0.5), sf.solvers.refit("fast")
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    if effort not in _EFFORTS:
        raise ValueError(f"effort must be 'fast', 'default' or 'thorough', not {effort!r}")
    return Solver(
        f"refit {effort}" if equalizes else f"refit {effort} alone",
        functools.partial(refitting.refit, _EFFORTS[effort]),
        chooses_masks=True,
        follows_dense=effort != "fast",
        evens_rows=True,
        equalizes=equalizes,
        weighs_outputs={"fast": 0, "default": 1, "thorough": 0.5}[effort],
        distills=effort == "thorough",
        removes_units=True,
        generates=4 if effort == "thorough" else 0.5,
    )


def nearest() -> Solver:
    """Prunes by the pruners' own scores and rounds to the nearest level, as with no data.

    The batches then serve only to calibrate activations.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx, solver = sf.quantize("*", sf.formats.integer(4)), sf.solvers.nearest()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    return Solver("nearest")


def wanda() -> Solver:
    """Wanda: prunes within each output by `|w_ij| * norm(x_j)`, with no weight update.

    See Sun et al., 2024, arXiv:2306.11695.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx, solver = sf.prune("*", 0.5), sf.solvers.wanda()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    return Solver("wanda", solve_wanda, ("prune",), chooses_masks=True)


def sparsegpt(damping: float = 0.01) -> Solver:
    """SparseGPT: prunes one input at a time, and corrects the later weights for each error.

    The score is `w^2 / inverse(H)_jj`, with `H` the Hessian `X^T X`. It also rounds, if the chain
    does. See Frantar and Alistarh, 2023, arXiv:2301.00774.

    Args:
        damping: added to the diagonal of the Hessian, as a share of its mean.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx, solver = sf.prune("*", 0.5), sf.solvers.sparsegpt()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    require_within("damping", damping, 1e-6)
    solve = functools.partial(solve_sparsegpt, damping)
    return Solver("sparsegpt", solve, ("prune",), chooses_masks=True)


def gptq(damping: float = 0.01, *, by_activity: bool = True) -> Solver:
    """GPTQ: rounds one input at a time, and corrects the later weights for each error.

    It lowers `|X W^T - X Q^T|^2`, and keeps the pruners' own masks. See Frantar et al., 2023,
    arXiv:2210.17323.

    Args:
        damping: added to the diagonal of the Hessian, as a share of its mean.
        by_activity: round the most active inputs first, which is known as act-order.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx, solver = sf.quantize("*", sf.formats.integer(4)), sf.solvers.gptq()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    require_within("damping", damping, 1e-6)
    return Solver("gptq", functools.partial(solve_gptq, damping, by_activity), ("quantize",))


def smoothquant(strength: float = 0.5, *, then: Solver | None = None) -> Rescaling:
    """SmoothQuant: moves the outliers of inputs into the weights, so that inputs round better.

    Input `j` is divided by `max|x_j|^strength / max|w_j|^(1 - strength)`. See Xiao et al., 2023,
    arXiv:2211.10438.

    Args:
        strength: from 0 to 1, how much of the difficulty moves into the weights.
        then: the solver to run afterwards. By default, weights go to the nearest level.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    >>> batches = [torch.randn(64, 8)]
    >>> int8 = sf.formats.integer(8)
    >>> tx, solver = sf.quantize("*", int8, activations=int8), sf.solvers.smoothquant()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    require_within("strength", strength, 0, 1)
    factors = functools.partial(rescaling.smoothquant, strength)
    return _rescaling("smoothquant", factors, "quantize_activations", then)


def awq(*, then: Solver | None = None) -> Rescaling:
    """AWQ: enlarges the weights of active inputs, so that rounding harms them less.

    Input `j` is divided by `mean|x_j|^a`, for the `a` that changes the output least. See Lin et al.,
    2024, arXiv:2306.00978.

    Args:
        then: the solver to run afterwards. By default, weights go to the nearest level.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    >>> batches = [torch.randn(64, 8)]
    >>> tx, solver = sf.quantize("*", sf.formats.integer(4)), sf.solvers.awq()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    return _rescaling("awq", rescaling.awq, "quantize", then)


def equalize(strength: float = 1.0, *, then: Solver | None = None) -> Rescaling:
    """Shares the outliers of inputs with their weights, so that rounding both costs least.

    Input `j` is divided by `(rms(x_j) / rms(w_j))^(strength / 2)`. `refit` does this itself for a
    language model whose activations are rounded to integers or to 4-bit floats.

    Args:
        strength: from 0 to 1. Less suits weights that have fewer bits than their inputs.
        then: the solver to run afterwards. By default it is `refit()`.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    >>> batches = [torch.randn(64, 8)]
    >>> int8 = sf.formats.integer(8)
    >>> tx, solver = sf.quantize("*", int8, activations=int8), sf.solvers.equalize()
    >>> _ = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    """
    require_within("strength", strength, 0, 1)
    factors = functools.partial(rescaling.equalize, strength)
    stage = _rescaling("equalize", factors, "quantize", refit() if then is None else then)
    return replace(stage, sampled=True)


def rotate(*, then: Solver | Rescaling | None = None) -> Rotation:
    """QuaRot's rotations that fold into the weights, which spread each outlier over all channels.

    The residual stream and the values of each attention head turn by randomized Hadamard matrices.
    A stream stays as it is under a tied head, or behind norms that write to it. See Ashkboos et al.,
    2024, arXiv:2404.00456.

    Args:
        then: the solver or the rescaling to run afterwards. By default it is `refit()`, which
            equalizes the rotated model.

    Returns:
        A value for `solver=` of `sf.oneshot`.

    >>> sf.solvers.rotate(then=sf.solvers.equalize(then=sf.solvers.gptq())).name
    'rotate, equalize, gptq'
    """
    then = refit() if then is None else then
    if not isinstance(then, Rescaling):
        _require_plain(then)
    return Rotation(f"rotate, {then.name}", then, ("quantize", *then.needs))


def _rescaling(
    name: str, factors: Callable[..., Tensor], need: Need, then: Solver | None
) -> Rescaling:
    then = nearest() if then is None else then
    _require_plain(then)
    return Rescaling(f"{name}, {then.name}", factors, then, (need, *then.needs))


def _require_plain(then: object) -> None:
    if not isinstance(then, Solver):
        raise TypeError(
            f"then= is a solver such as sf.solvers.gptq() that rescales nothing, not {then!r}"
        )
