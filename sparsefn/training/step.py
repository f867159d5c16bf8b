"""`make_step`: the hand-written step's arithmetic, run the fastest way that works."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.formats import widened
from sparsefn.core.schedules import require_count
from sparsefn.core.selectors import Selector
from sparsefn.core.transform import (
    Seen,
    Transform,
    add_updates,
    advance,
    check_state,
    forward,
    loss_of,
    trainable_leaves,
    view_of,
)
from sparsefn.core.trees import Leaves, State, Tree
from sparsefn.training import compiling, microbatches
from sparsefn.training.compiling import CannotCompile
from sparsefn.training.gradients import gradients, pure_forward

Path = Literal["compiled", "compiled update", "eager"]
_log = logging.getLogger("sparsefn")


class Step:
    """`step(params, state, *batch) -> (params, state, out)`. `sf.make_step` makes one.

    Attributes:
        path: how the last call ran. "compiled" is one graph; "compiled update" runs the model eagerly
            between a compiled view and a compiled update; "eager" compiles nothing.
        reason: why the path is not "compiled".
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        tx: Transform,
        has_aux: bool,
        donate: bool,
        accumulate: int,
        autocast: torch.dtype | None,
        trainable: Selector | None,
        compile: bool,
    ) -> None:
        self.path: Path | None = None
        self.reason: str | None = None
        self._loss_fn, self._tx, self._has_aux, self._donate = loss_fn, tx, has_aux, donate
        self._accumulate, self._autocast, self._trainable = accumulate, autocast, trainable
        self._compile = compile

    def __repr__(self) -> str:
        return f"Step(path={self.path!r}, reason={self.reason!r})"

    def __call__(self, params: Tree, state: State, *batch: Any) -> tuple[Tree, State, Any]:
        if self.path is None:
            self._prepare(params, state)
        cast = torch.autocast(self._device.type, self._autocast) if self._autocast else None
        with cast or contextlib.nullcontext():
            if self.path != "compiled":
                return self._in_pieces(params, state, batch)
            try:
                with torch.no_grad():
                    return self._whole(params, state, compiling.with_free_sizes(batch))
            except CannotCompile as error:
                reason = f"the step could not be traced whole: {error}"
            # If the fault is the user's, this raises it plainly and the path stays as it was.
            result = self._in_pieces(params, state, batch)
            if self.path == "compiled":
                self._fall_back("compiled update", reason)
            return result

    def _prepare(self, params: Tree, state: State) -> None:
        leaves = trees.tensors(params)
        check_state(self._tx, leaves, state)
        self._learning = tuple(trainable_leaves(leaves, self._trainable))
        self._device = next(iter(leaves.values())).device
        if self._donate:
            _refuse_shared_memory({"params": params, "state": state})
        if not self._compile:
            self.path, self.reason = "eager", "compile=False"
        elif reason := compiling.missing_compiler(self._device):
            self._fall_back("eager", reason)
        else:
            compiling.begin(self._device)
            self._whole = compiling.compiled(lambda *args: self._in_one_graph(*args))
            self._pieces = {
                "_view": compiling.compiled(lambda *args: self._view(*args)),
                "_commit": compiling.compiled(lambda *args: self._commit(*args)),
            }
            self.path = "compiled"
            if self._accumulate > 1:
                self.path, self.reason = "compiled update", "accumulate runs the model eagerly"

    def _fall_back(self, path: Path, reason: str) -> None:
        self.path, self.reason = path, reason
        _log.warning("sparsefn: this step takes the slower path %r, because %s", path, reason)

    def _piece(self, name: str, *args: Any) -> Any:
        if self.path != "eager":
            try:
                return self._pieces[name](*args)
            except CannotCompile as error:
                result = getattr(self, name)(*args)
                self._fall_back("eager", f"the chain could not be compiled: {error}")
                return result
        return getattr(self, name)(*args)

    def _view(self, leaves: Leaves, state: State) -> Leaves:
        # No masks here: an update has left the pruned weights at zero.
        viewed = view_of(self._tx, leaves, state)
        return {name: leaf for name, leaf in viewed.items() if leaf is not leaves[name]}

    def _loss(
        self, params: Tree, view: Leaves, state: State, batch: tuple[Any, ...]
    ) -> tuple[Tensor, tuple[Any, Seen]]:
        out, seen = forward(self._tx, self._loss_fn, params, view, state, batch, {})
        return loss_of(out, self._has_aux), (out, seen)

    def _in_one_graph(self, params: Tree, state: State, batch: Any) -> tuple[Tree, State, Any]:
        leaves = trees.tensors(params)
        check_state(self._tx, leaves, state)

        def objective(learning: Leaves) -> tuple[Tensor, tuple[Any, Seen]]:
            current = {**leaves, **learning}
            return self._loss(params, {**current, **self._view(current, state)}, state, batch)

        learning = {name: leaves[name] for name in self._learning}
        grads, (out, seen) = torch.func.grad(objective, has_aux=True)(learning)
        out = _own_copy(out)
        leaves, state = self._commit(leaves, state, grads, seen)
        return trees.replace(params, leaves), state, out

    def _in_pieces(self, params: Tree, state: State, batch: Any) -> tuple[Tree, State, Any]:
        leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
        check_state(self._tx, leaves, state)
        with torch.enable_grad():
            if self._accumulate == 1:
                grads, out, seen = self._gradients(params, leaves, state, batch)
            else:
                grads, out, seen = self._accumulated(params, leaves, state, batch)
        with torch.no_grad():
            leaves, state = self._piece("_commit", leaves, state, grads, seen)
        return trees.replace(params, leaves), state, out

    def _gradients(
        self, params: Tree, leaves: Leaves, state: State, batch: tuple[Any, ...]
    ) -> tuple[Leaves, Any, Seen]:
        learning = {name: leaves[name].detach().requires_grad_() for name in self._learning}
        view = {**leaves, **learning}
        view.update(self._piece("_view", view, state))
        with pure_forward():
            loss, (out, seen) = self._loss(params, view, state, batch)
        del view  # the backward pass frees each viewed weight as it goes
        return gradients(loss, learning), _own_copy(out), trees.map_tensors(Tensor.detach, seen)

    def _accumulated(
        self, params: Tree, leaves: Leaves, state: State, batch: tuple[Any, ...]
    ) -> tuple[Leaves, Any, Seen]:
        pieces = microbatches.split(batch, self._accumulate)
        rows = [size for _, size in pieces]
        total = {name: widened(torch.zeros_like(leaves[name])) for name in self._learning}
        outs: list[Any] = []
        seen: Seen = {}
        for piece, size in pieces:
            piece = microbatches.carry(piece, outs[-1]) if outs else piece
            grads, out, observed = self._gradients(params, leaves, state, piece)
            for name in total:
                total[name].add_(grads.pop(name), alpha=size / sum(rows))
            outs.append(out)
            seen = self._tx.merge(seen, observed)
        return total, microbatches.join(outs, rows, batch), seen

    def _commit(
        self, leaves: Leaves, state: State, grads: Leaves, seen: Seen
    ) -> tuple[Leaves, State]:
        updates, after = advance(self._tx, grads, state, leaves, seen)
        result = ({**leaves, **add_updates(leaves, updates)}, after)
        if self._donate:
            return _written_over((leaves, state), result)
        return trees.unshared(result, leaves, state)


def make_step(
    loss_fn: Callable[..., Any],
    tx: Transform,
    *,
    has_aux: bool = False,
    donate: bool = False,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    trainable: Selector | None = None,
    compile: bool = True,
) -> Step:
    """One training step: `step(params, state, *batch) -> (params, state, out)`.

    Args:
        loss_fn: `(params, *batch) -> loss`, or `(loss, aux)` with `has_aux`. `out` is its result.
        donate: the caller gives up `params` and `state`, and their memory is reused.
        accumulate: run the batch as this many micro-batches, and update once.
        autocast: a dtype for `torch.autocast`, such as `torch.bfloat16`.
        trainable: the leaves to train. Give `tx.init` the same, and the others cost no moments.
        compile: False starts at once and runs slower.
    """
    require_count("accumulate", accumulate, least=1)
    if not isinstance(tx, Transform):
        raise TypeError(f"make_step(loss_fn, tx) needs a Transform as tx, not {type(tx).__name__}")
    if autocast is not None and not isinstance(autocast, torch.dtype):
        raise TypeError(f"autocast must be a dtype such as torch.bfloat16, not {autocast!r}")
    return Step(loss_fn, tx, has_aux, donate, accumulate, autocast, trainable, compile)


def _own_copy(out: Tree) -> Tree:
    """`out` may hold a parameter, which donation is about to overwrite."""
    return trees.map_tensors(lambda leaf: leaf.detach().clone(), out)


def _written_over(old: Tree, new: Tree) -> Tree:
    """`new`, with its floating tensors moved into the memory of their namesakes in `old`."""
    slots = trees.tensors(old)
    values = {n: leaf for n, leaf in trees.tensors(new).items() if leaf is not slots.get(n)}
    moved = [
        n for n, leaf in values.items() if n in slots and leaf.is_floating_point() and leaf.ndim
    ]
    # A link may hand on an input under another name, so such values are read before any write.
    # The compiler drops the copies that it does not need.
    if torch.compiler.is_compiling():
        values.update({name: values[name].clone() for name in moved})
    else:
        memory = {leaf.untyped_storage().data_ptr() for leaf in slots.values()}
        values.update(
            {n: v.clone() for n, v in values.items() if v.untyped_storage().data_ptr() in memory}
        )
    values.update({name: slots[name].copy_(values[name]) for name in moved})
    return trees.replace(new, values)


def _refuse_shared_memory(tree: Tree) -> None:
    owners: dict[int, str] = {}
    for name, leaf in trees.tensors(tree).items():
        if leaf.numel() and owners.setdefault(leaf.data_ptr(), name) != name:
            raise ValueError(
                f"{name!r} and {owners[leaf.data_ptr()]!r} share memory, so they cannot both be "
                "donated. sf.params(model) lists a tied weight once; otherwise clone one of them."
            )
