"""`attach`: a chain inside an ordinary loop, where `optimizer.step()` also compresses."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base import collectives, trees
from sparsefn.base.schedules import Number
from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import is_sharded, shard_like
from sparsefn.base.trees import State, Tree
from sparsefn.bridges import copies, host
from sparsefn.bridges.forward import ViewedForward
from sparsefn.bridges.fsdp import reshard
from sparsefn.bridges.loss_terms import LossTerms
from sparsefn.bridges.optimizer import HostedUpdate
from sparsefn.bridges.param_groups import ScheduledGroups
from sparsefn.bridges.stepping import StepHooks
from sparsefn.core import learned_tensors
from sparsefn.core.finalize import finalize
from sparsefn.core.phases import check_state, enter_contexts
from sparsefn.core.state import FROZEN
from sparsefn.core.transform import Transform, from_links
from sparsefn.models import state as model_state
from sparsefn.models.attached import reworking
from sparsefn.models.state import OwnHook
from sparsefn.optim.metrics import metrics
from sparsefn.torch_compat.modules import uncompiled

_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_orig_mod)\.")
_attached: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(
    tx: Transform,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    state: State | None = None,
    example: Any = None,
    seed: int = 0,
    group: collectives.ProcessGroup = None,
) -> Handle:
    """Runs a chain inside an ordinary torch.optim loop, so that `optimizer.step()` also compresses.

    Args:
        tx: a chain with no optimizer and no gate, or one that a recipe has built.
        model: the module that trains. It may be wrapped in DDP or `torch.compile`.
        optimizer: its optimizer, or a list of those that share its parameters, such as Muon and AdamW.
            The steps that they take after one backward pass count as one update.
        state: one to go on from, such as that of `sf.oneshot`, whose parameters `model` holds.
        example: one batch, for links that must see the model run.
        seed: for the links that draw random numbers.
        group: the ranks that train this model together. By default, if there are several, those of DDP
            or else all. False is this one alone.

    Returns:
        A handle, which holds the chain's state. The chain runs until it is detached.

    >>> model = torch.nn.Linear(4, 4)
    >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
    >>> handle = sf.attach(sf.prune(sf.weights(model), 0.75), model, optimizer)
    >>> model(torch.randn(2, 4)).sum().backward()
    >>> optimizer.step()
    >>> int(model.weight.count_nonzero())
    4
    """
    return Handle(tx, model, optimizer, state=state, example=example, seed=seed, group=group)


class Handle:
    """What `sf.attach` returns. As a context manager it detaches at the end.

    Args:
        tx: as for `sf.attach`.
        model: as for `sf.attach`.
        optimizer: as for `sf.attach`.
        state: as for `sf.attach`.
        example: as for `sf.attach`.
        seed: as for `sf.attach`.
        group: as for `sf.attach`.
        constant_scheduler: the loop has a scheduler that never changes the rate, so a recipe may set it.
        loss_in_output: whether a `loss` in the model's output gets the chain's terms added.

    Attributes:
        tx: the chain without any optimizer, for the pure functions to read.
        state: its state, whose entries are replaced at each update.
    """

    def __init__(
        self,
        tx: Transform,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        state: State | None = None,
        example: Any = None,
        seed: int = 0,
        group: collectives.ProcessGroup = None,
        constant_scheduler: bool = False,
        loss_in_output: bool = True,
    ) -> None:
        self.model = _unwrapped(model)
        self._optimizers = host.host_optimizers(optimizer, self.model)
        if any(part in _attached for part in (self.model, *self._optimizers)):
            raise ValueError(
                "this model or optimizer is attached already. Detach that, and chain the two."
            )
        self._group = _ranks(model) if group is None else group or None
        self._clock = next((key for key, link in tx.links.items() if link.traits.host), None)
        settings = tx.links[self._clock].traits.host if self._clock else None
        replaced = settings.optimizer if settings else None
        self.tx = from_links({key: link for key, link in tx.links.items() if key != replaced})
        _require_hostable(self.tx)
        copies.release_copy(self.model)
        reshard(self.model)
        model_state.zero_masked_weights(self.model)
        self.state = self._first_state(state, replaced, example, seed)

        links, optimizer_at = self.tx.links, list(tx.links).index(replaced) if replaced else None
        learned = learned_tensors.learned(links, self.state)
        self._learned = {name: leaf.clone().requires_grad_() for name, leaf in learned.items()}
        self._learner = host.for_any_shape(self._optimizers)
        self._scheduled = ScheduledGroups(
            settings, self.model, self._optimizers, constant_scheduler
        )
        self._update = HostedUpdate(links, self.state, optimizer_at)
        self._forward = ViewedForward(links, self.state, self.model, self._learned)
        self._terms = LossTerms(self._forward)
        self._terms.in_output = loss_in_output
        self._steps = StepHooks(
            self._optimizers,
            self._update,
            self._forward,
            self._terms,
            self._scheduled,
            self._group,
            self._after_update,
        )
        self._contexts, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._install()
        self._start()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def loss(self, loss: Tensor, share: Number = 1.0) -> Tensor:
        """Adds the chain's distillation and penalties, over the forward passes since the last call.

        Args:
            loss: your own. A `loss` in the model's output has the terms already, and is returned as it is.
            share: what the terms are multiplied by, if `loss` is already divided among micro-batches.

        Returns:
            The loss to call `backward` on.
        """
        return self._terms.added_to(loss, share)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for code that reads weights outside any `forward`. Inside, they are the view."""
        self._steps.before_forward(self.model)
        return self._forward.scope(self.model)

    def apply_masks(self) -> None:
        """Masks weights that you have written to the model now, and not only before its next pass."""
        self._steps.settle()

    def metrics(self) -> dict[str, float]:
        """Returns what `sf.metrics` does, with the learning rate if the recipe sets it."""
        rates = {"learning_rate": self._scheduled.rates[0]} if self._scheduled.rates else {}
        return {**metrics(self.tx, self.state), **rates}

    def finalize(self, *, partial: bool = False, infinite: Selector | None = None) -> Tree:
        """Calls `sf.finalize` on the model's parameters and buffers, as they are now.

        Args:
            partial: ship things as they stand, though a schedule has not finished.
            infinite: parameters that hold infinities on purpose.

        Returns:
            The tree to save or export.
        """
        self.apply_masks()
        self._forward.in_place.restore()
        params, buffers = self._forward.params(), model_state.buffers(self.model)
        small = finalize(
            self.tx, params, self.state, buffers=buffers, partial=partial, infinite=infinite
        )
        return {_WRAPPERS.sub("", name): leaf for name, leaf in small.items()}

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of all that resuming needs, beside the model's and the optimizer's own."""
        self._steps.end_update()
        moments = {name: self._learner.state.get(leaf, {}) for name, leaf in self._learned.items()}
        return _copied({"state": self.state, "moments": moments, "own": self._scheduled.own})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from an earlier run. Load the model's own state first.

        Args:
            saved: what `state_dict` returned.
        """
        if not isinstance(saved, Mapping) or set(saved) != {"state", "moments", "own"}:
            raise ValueError("this is not what handle.state_dict() returned. Pass that.")
        check_state(self.tx.links, self._forward.params(), saved["state"])
        self.state.update(_copied(_placed(saved["state"], self.state)))
        self._scheduled.own = {
            key: saved["own"].get(key, own) for key, own in self._scheduled.own.items()
        }
        for name, value in learned_tensors.learned(self.tx.links, self.state).items():
            leaf = self._learned[name]
            leaf.detach().copy_(value)
            self._learner.state[leaf] = trees.map_tensors(
                lambda x: x.to(value.device if x.ndim == value.ndim else x.device, copy=True),  # noqa: B023
                saved["moments"][name],
            )
        self._start()

    def detach(self) -> None:
        """Removes every trace. The model keeps its zeros, and its weights are not rounded."""
        self._hooks.close()

    def _first_state(
        self, state: State | None, replaced: str | None, example: Any, seed: int
    ) -> State:
        params, links = dict(self.model.named_parameters()), self.tx.links
        if state is None:
            given = {} if example is None else {"model": self.model, "example": example}
            state = self.tx.init(params, seed, **given)
        elif any(map(is_sharded, params.values())):
            on_weights = from_links({key: link for key, link in links.items() if not link.probes})
            state = _placed(state, on_weights.init(params))
        check_state(links, dict(params), {k: own for k, own in state.items() if k != replaced})
        # Here `requires_grad` says what is frozen, and it may change during the run.
        return _copied({key: own for key, own in state.items() if key not in (replaced, FROZEN)})

    def _install(self) -> None:
        undo, model, forward = self._hooks, self.model, self._forward
        for optimizer in self._optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(self._steps.before_step))
            undo.enter_context(optimizer.register_step_post_hook(self._steps.after_step))
        hook = OwnHook(self._steps.before_forward)
        undo.enter_context(model.register_forward_pre_hook(hook))
        if self._learned:
            undo.enter_context(host.also_training(self._learner, self._learned))
            undo.enter_context(model.register_forward_pre_hook(OwnHook(self._follow_zero_grad)))
        if not forward.shards:
            on_pass = copies.CopyHook(forward, "follow_if_written")
            on_load = copies.CopyHook(forward, "take_snapshot")
            undo.enter_context(model.register_forward_pre_hook(on_pass))
            undo.enter_context(model.register_load_state_dict_post_hook(on_load))
        elif any(link.view for link in self.tx.links.values()):
            forward.in_place.install(model, undo)
        for leaf in self._learned.values() if self._group else ():  # DDP knows only the model's own
            undo.enter_context(leaf.register_hook(self._mean_over_ranks))
        if forward.reworks:
            reworking.add(model)
            undo.callback(reworking.discard, model)
        undo.callback(model_state.fill_empty_norms, model)
        undo.callback(forward.remove)
        undo.callback(self._scheduled.write, None)
        undo.callback(self._contexts.close)
        undo.callback(self._steps.finish)
        for part in (model, *self._optimizers):
            _attached.add(part)
            undo.callback(_attached.discard, part)

    def _start(self) -> None:
        with torch.no_grad():
            self._update.start(self._forward.params())
        self._await_forward()
        copies.after_new_state(self._forward)

    def _after_update(self) -> None:
        self._await_forward()
        copies.after_update(self.model)

    def _await_forward(self) -> None:
        """Gets ready for the passes of the next update."""
        terms, links = self._terms, self.tx.links
        self._contexts.close()
        self._forward.reset()
        terms.reset()
        if self._clock:
            self._scheduled.write(self.state[self._clock]["step"])
        if any(link.context for link in links.values()):
            self._contexts.enter_context(enter_contexts(links, self.state, terms.watched))
        if terms.needed:  # after the contexts' own hooks
            hook = self.model.register_forward_hook(OwnHook(terms.after_forward), with_kwargs=True)
            self._contexts.enter_context(hook)

    def _mean_over_ranks(self, grad: Tensor) -> Tensor:
        return collectives.all_reduce_mean({"": grad}, self._group)[""]

    def _follow_zero_grad(self, *_: Any) -> None:
        """`model.zero_grad()` does not reach what links learn, and a skipped step leaves infinities there."""
        if all(leaf.grad is None for leaf in self.model.parameters()):
            for leaf in self._learned.values():
                leaf.grad = None


def _copied(tree: State) -> State:
    return dict(trees.map_tensors(lambda leaf: leaf.detach().clone(), tree))


def _placed(state: State, like: State) -> State:
    """On the devices and in the shards of `like`."""
    places = trees.tensors(like)

    def placed(name: str, leaf: Tensor) -> Tensor:
        return shard_like(leaf.to(places[name].device), places[name]) if name in places else leaf

    return dict(trees.map_named(placed, dict(state)))


def _unwrapped(model: nn.Module) -> nn.Module:
    """Leaves keep the names that they have without DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return model if (inner := uncompiled(model)) is model else _unwrapped(inner)


def _ranks(model: nn.Module) -> collectives.ProcessGroup:
    """Those of DDP, or else all, if there are several."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return getattr(model, "process_group", dist.group.WORLD) if several else None


def _require_hostable(tx: Transform) -> None:
    for key, link in tx.links.items():
        if link.traits.is_optimizer or link.gate:
            raise ValueError(
                f"{key} is the training loop's job here: it has its own optimizer, and accumulates or "
                "skips steps itself. Leave that link out of the chain."
            )
