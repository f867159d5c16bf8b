"""`make_step`: the hand-written step's arithmetic, run the fastest way that works."""

from __future__ import annotations

import contextlib
import logging
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from sparsefn.base import collectives, trees
from sparsefn.base.donated import require_not_donated
from sparsefn.base.dtypes import upcast
from sparsefn.base.frozen import frozen_names, mark_frozen
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import require_count
from sparsefn.core import learned_tensors
from sparsefn.core.phases import (
    Seen,
    add_updates,
    chain_masks,
    check_state,
    compute_updates,
    compute_view,
    forward,
    merge_across_ranks,
    objective,
    scalar_loss,
)
from sparsefn.core.state import FROZEN, trainable_leaves, unfrozen
from sparsefn.core.transform import Transform
from sparsefn.torch_compat.autograd import write_stamps
from sparsefn.torch_compat.compiler import CannotCompile, missing_compiler
from sparsefn.training import compiling, microbatches
from sparsefn.training.donation import handed_over, refuse_shared_memory, written_over
from sparsefn.training.gradients import gradients, guarded
from sparsefn.training.microbatches import Batch
from sparsefn.training.workspace import Workspace

T = TypeVar("T")
Result = tuple[Tree, State, Any]
Path = Literal["compiled", "compiled update", "eager"]
_log = logging.getLogger("sparsefn")


@dataclass(frozen=True)
class StepOptions:
    """The keywords of `make_step`, which describes them."""

    has_aux: bool
    donate: bool
    accumulate: int
    shared: tuple[int, ...]
    autocast: torch.dtype | None
    trainable: Selector | None
    compile: bool
    group: collectives.ProcessGroup


class Step:
    """`step(params, state, *batch) -> (params, state, out)`. `sf.make_step` makes one.

    Args:
        loss_fn: the loss function.
        tx: the chain.
        options: the other arguments of `sf.make_step`, checked.

    Attributes:
        path: how the last call ran. "compiled" is one graph; "compiled update" runs the model eagerly
            between a compiled view and a compiled update; "eager" compiles nothing.
        reason: why the path is not "compiled".

    >>> tx, params = sf.sgd(0.1), {"w": torch.ones(2)}
    >>> step = sf.make_step(lambda params: params["w"].sum(), tx, compile=False)
    >>> params, state, loss = step(params, tx.init(params))
    >>> step
    Step(path='eager', reason='compile=False')
    """

    def __init__(self, loss_fn: Callable[..., Any], tx: Transform, options: StepOptions) -> None:
        self.path: Path | None = None
        self.reason: str | None = None
        self._loss_fn, self._tx, self._options = loss_fn, tx, options
        self._returned: list[weakref.ref[Tensor]] = []
        self._stamps: list[int] = []

    def __repr__(self) -> str:
        return f"Step(path={self.path!r}, reason={self.reason!r})"

    def __call__(self, params: Tree, state: State, *batch: Any) -> Result:
        """Takes one step.

        Args:
            params: the parameters.
            state: the chain's state for them.
            *batch: the loss function's other arguments.

        Returns:
            The new parameters, the new state, and what the loss function returned.
        """
        given = trees.tensors(params)
        if not self._just_returned(given, state):
            params, self._marked = self._admitted(params, state), frozen_names(given)
        params, after, out = self._on_best_path(params, state, batch)
        leaves = trees.tensors(params)
        if self._options.donate:
            leaves, after = handed_over(given, state, leaves, after)
            params = trees.replace(params, leaves)
        mark_frozen(leaves, self._marked)
        watched = self._watched(leaves, after)
        self._returned, self._stamps = list(map(weakref.ref, watched)), write_stamps(watched)
        return params, after, out

    def _watched(self, leaves: Leaves, state: State) -> list[Tensor]:
        """The tensors that show whether the caller has changed anything that `_admitted` checks."""
        links, first = self._tx.links, trees.first_tensor(state)
        masks = [link.masks(state[key]) for key, link in links.items() if link.masks]
        found = [*leaves.values(), *(mask for own in masks for mask in own.values())]
        return found if first is None else [*found, first]

    def _just_returned(self, leaves: Leaves, state: State) -> bool:
        if (
            not self._returned
            or not isinstance(state, dict)
            or self._tx.links.keys() - state.keys()
        ):
            return False
        now = self._watched(leaves, state)
        # A tensor has one weak reference for as long as anything holds that.
        same = all(map(operator.is_, map(weakref.ref, now), self._returned))
        return same and write_stamps(now) == self._stamps

    def _admitted(self, params: Tree, state: State) -> Tree:
        """Checks parameters that this step did not just return, and applies the masks to them.

        An update leaves pruned weights at zero, so no later forward pass has to apply the masks.
        """
        require_not_donated(params)
        leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
        check_state(self._tx.links, leaves, state)
        if self._options.donate:
            refuse_shared_memory({"params": params, "state": state})
        if self.path is None:
            self._prepare(leaves)
        for name, mask in chain_masks(self._tx.links, state).items():
            pruned = apply_mask(leaves[name], mask)
            leaves[name] = leaves[name].copy_(pruned) if self._options.donate else pruned
        return trees.replace(params, leaves)

    def _on_best_path(self, params: Tree, state: State, batch: Batch) -> Result:
        dtype = self._options.autocast
        precision = torch.autocast(self._device.type, dtype) if dtype else None
        with torch.enable_grad(), precision or contextlib.nullcontext():
            if self.path != "compiled":
                return self._run(params, state, batch)
            for last_try in (False, True):
                try:
                    marked = compiling.with_dynamic_sizes(batch)
                    return cast("Result", self._compiled["_run"](params, state, marked))
                except CannotCompile as error:
                    reason = f"the step could not be traced whole: {error}"
                if not last_try:
                    self._rehearse(params, state, batch)
            # If the fault is the user's, this raises it plainly and the path stays as it was.
            result = self._run(params, state, batch)
            if self.path == "compiled":
                self._fall_back("compiled update", reason)
            return result

    def _rehearse(self, params: Tree, state: State, batch: Batch) -> None:
        """Some models set themselves up on their first call, in ways that cannot be traced."""
        devices = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(devices), guarded():
            view = compute_view(self._tx.links, trees.tensors(params), state)
            wanted = {
                n: p.detach().requires_grad_() for n, p in self._trainable_of(view, state).items()
            }
            forward(self._tx.links, self._loss_fn, params, {**view, **wanted}, state, batch, {})

    def _prepare(self, leaves: Leaves) -> None:
        self._first_trainable = tuple(trainable_leaves(leaves, self._options.trainable))
        self._device = next(iter(leaves.values())).device
        if not self._options.compile:
            self.path, self.reason = "eager", "compile=False"
        elif any(map(is_sharded, leaves.values())):
            self.path, self.reason = "eager", "the parameters are DTensors"
        elif reason := missing_compiler(self._device):
            self._fall_back("eager", reason)
        else:
            compiling.announce(self._device)
            parts = (self._run, self._view, self._commit)
            # Without donation results would come from it too, and stay in it once they are dropped.
            self._workspace = Workspace(leaves.values() if self._options.donate else ())
            self._compiled = {p.__name__: compiling.compiled(p, self._workspace) for p in parts}
            self.path = "compiled"
            if self._options.accumulate > 1:
                self.path, self.reason = "compiled update", "accumulate runs the model eagerly"
            elif self._options.group is not None:
                self.path, self.reason = "compiled update", "the ranks meet between the passes"

    def _fall_back(self, path: Path, reason: str) -> None:
        self.path, self.reason = path, reason
        _log.warning("sparsefn: this step takes the slower path %r, because %s", path, reason)

    def _part(self, part: Callable[..., T], *args: Any) -> T:
        """Run a part of the step: compiled on its own, unless the whole is being traced."""
        if torch.compiler.is_compiling() or self.path == "eager":
            return part(*args)
        try:
            result: T = self._compiled[part.__name__](*args)
        except CannotCompile as error:
            result = part(*args)
            self._fall_back("eager", f"the chain could not be compiled: {error}")
        return result

    def _run(self, params: Tree, state: State, batch: Batch) -> Result:
        leaves = trees.tensors(params)
        check_state(self._tx.links, leaves, state)
        differentiate = self._gradients if self._options.accumulate == 1 else self._accumulated
        grads, out, seen = differentiate(params, leaves, state, batch)
        with torch.no_grad():
            if self._options.group is not None:
                grads = collectives.all_reduce_mean(grads, self._options.group)
                seen = merge_across_ranks(self._tx.links, seen, self._options.group, self._device)
            leaves, state = self._part(self._commit, leaves, state, grads, seen)
        return trees.replace(params, leaves), state, out

    def _gradients(
        self, params: Tree, leaves: Leaves, state: State, batch: Batch
    ) -> tuple[Leaves, Any, Seen]:
        links = self._tx.links
        wanted = {n: p.detach().requires_grad_() for n, p in self._wanted(leaves, state).items()}
        state = learned_tensors.with_learned(links, state, wanted)
        view = {name: wanted.get(name, leaf) for name, leaf in leaves.items()}
        params = trees.replace(params, view)
        view.update(self._part(self._view, view, state))
        with contextlib.nullcontext() if torch.compiler.is_compiling() else guarded():
            out, seen = forward(links, self._loss_fn, params, view, state, batch, {})
            total = objective(links, scalar_loss(out, self._options.has_aux), view, state, seen)
            del view  # the backward pass frees each viewed weight as it goes
            grads = gradients(total, wanted)
        # Copied, because `out` may hold a parameter that donation is about to overwrite.
        out, seen = trees.map_tensors(lambda leaf: leaf.detach().clone(), (out, seen))
        return grads, out, seen

    def _accumulated(
        self, params: Tree, leaves: Leaves, state: State, batch: Batch
    ) -> tuple[Leaves, Any, Seen]:
        whole = microbatches.whole_arguments(batch, self._options.shared)
        pieces = microbatches.split(batch, self._options.accumulate, whole)
        rows = [size for _, size in pieces]
        total = {
            name: upcast(torch.zeros_like(p)) for name, p in self._wanted(leaves, state).items()
        }
        outs: list[Any] = []
        seen: Seen = {}
        for piece, size in pieces:
            piece = microbatches.carry(piece, outs[-1], whole) if outs else piece
            grads, out, observed = self._gradients(params, leaves, state, piece)
            for name in total:
                total[name].add_(grads.pop(name), alpha=size / sum(rows))
            outs.append(out)
            seen = self._tx.merge(seen, observed)
        return total, microbatches.join(outs, rows, batch, whole), seen

    def _trainable_of(self, leaves: Leaves, state: State) -> Leaves:
        """Those that `trainable=` names, or else those that were not frozen at `tx.init`."""
        frozen = state.get(FROZEN, {}) if self._options.trainable is None else {}
        chosen = trainable_leaves(leaves, self._options.trainable, self._first_trainable)
        return {name: leaf for name, leaf in chosen.items() if name not in frozen}

    def _wanted(self, leaves: Leaves, state: State) -> Leaves:
        """All that gets a gradient: trainable parameters, and what links learn."""
        free = unfrozen(self._tx.links, self._trainable_of(leaves, state), leaves, state)
        return {**free, **learned_tensors.learned(self._tx.links, state)}

    def _view(self, leaves: Leaves, state: State) -> Leaves:
        viewed = compute_view(self._tx.links, leaves, state)
        return {name: leaf for name, leaf in viewed.items() if leaf is not leaves[name]}

    def _commit(
        self, leaves: Leaves, state: State, grads: Leaves, seen: Seen
    ) -> tuple[Leaves, State]:
        updates, after = compute_updates(self._tx.links, grads, state, leaves, seen)
        result = ({**leaves, **add_updates(leaves, updates)}, after)
        owned: tuple[Leaves, State] = (
            written_over((leaves, state), result)
            if self._options.donate
            else trees.without_aliasing(result, leaves, state)
        )
        return owned


def make_step(
    loss_fn: Callable[..., Any],
    tx: Transform,
    *,
    has_aux: bool = False,
    donate: bool = False,
    accumulate: int = 1,
    shared: tuple[int, ...] = (),
    autocast: torch.dtype | None = None,
    trainable: Selector | None = None,
    compile: bool = True,
    group: collectives.ProcessGroup = None,
) -> Step:
    """Makes the training step of a loss function and a chain, compiled where that is possible.

    It is the arithmetic of the hand-written step, tuned. It is not for use under `grad` or `vmap`.

    Args:
        loss_fn: `(params, *batch) -> loss`. It must be pure.
        tx: a chain with an optimizer.
        has_aux: `loss_fn` returns `(loss, aux)`.
        donate: the caller gives up `params` and `state`, and the step writes its results over them.
            Passing them anywhere again is an error.
        accumulate: run the batch as this many micro-batches, and update once.
        shared: positions in the batch that `accumulate` must not cut.
        autocast: a dtype for `torch.autocast`, such as `torch.bfloat16`.
        trainable: the leaves to train. By default, all that were not frozen at `tx.init`.
        compile: False starts at once and runs slower.
        group: for data parallelism, such as `torch.distributed.group.WORLD`. Each rank passes its own
            batch, and gets the update of all of them joined.

    Returns:
        An `sf.Step`, called as `step(params, state, *batch)`. That returns `(params, state, out)`, where
        `out` is what `loss_fn` returned on this rank.

    >>> tx, params = sf.sgd(0.25), {"w": torch.ones(2)}
    >>> step = sf.make_step(lambda params, x: (params["w"] * x).sum(), tx, compile=False)
    >>> params, state, loss = step(params, tx.init(params), torch.tensor([1.0, 2.0]))
    >>> params, loss
    ({'w': tensor([0.7500, 0.5000])}, tensor(3.))
    """
    require_count("accumulate", accumulate, least=1)
    if not isinstance(tx, Transform):
        raise TypeError(f"make_step(loss_fn, tx) needs a Transform as tx, not {type(tx).__name__}")
    if autocast is not None and not isinstance(autocast, torch.dtype):
        raise TypeError(f"autocast must be a dtype such as torch.bfloat16, not {autocast!r}")
    if not any(link.traits.may_optimize for link in tx.links.values()):
        raise ValueError(
            f"{tx} has no optimizer, so its step would climb the loss. Chain one before it: "
            "sf.chain(sf.adamw(1e-3), tx)."
        )
    if autocast == torch.float16 and not any(link.loss_scale for link in tx.links.values()):
        raise ValueError("float16 loses small gradients. Begin the chain with sf.scale_loss().")
    options = StepOptions(
        has_aux, donate, accumulate, tuple(shared), autocast, trainable, compile, group or None
    )
    return Step(loss_fn, tx, options)
