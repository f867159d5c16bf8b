"""`attach`: a chain inside an ordinary loop, where `optimizer.step()` also compresses."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base import collectives, trees
from sparsefn.base.schedules import Number
from sparsefn.base.sharding import is_sharded, shard_like
from sparsefn.base.trees import State, Tree
from sparsefn.bridges import param_groups
from sparsefn.bridges.forward import Scopes
from sparsefn.bridges.fsdp import reshard
from sparsefn.bridges.loss_terms import Terms
from sparsefn.bridges.optimizer import Stepper, hosted_by
from sparsefn.core import learned_tensors
from sparsefn.core.finalize import finalize
from sparsefn.core.phases import (
    check_state,
    compute_view,
    enter_contexts,
    merge_across_ranks,
    penalties,
)
from sparsefn.core.transform import Transform, from_links
from sparsefn.models import state as model_state
from sparsefn.models.state import OwnHook
from sparsefn.optim.metrics import metrics

_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_orig_mod)\.")
_attached: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(
    tx: Transform,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    state: State | None = None,
    example: Any = None,
    seed: int = 0,
    group: collectives.ProcessGroup = None,
) -> Handle:
    """Drive `tx` from `optimizer.step()`, until the handle is detached.

    Args:
        tx: a chain with no optimizer, or one that a recipe has built.
        state: one to go on from, such as that of `sf.oneshot`, whose parameters `model` holds.
        example: one batch, for links that must see the model run.
        group: the ranks that train this model together. By default, if there are several, those of DDP
            or else all. False is this one alone.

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

    Attributes:
        tx, state: the chain without any optimizer, and its state, for the pure functions to read.
    """

    def __init__(
        self,
        tx: Transform,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        state: State | None = None,
        example: Any = None,
        seed: int = 0,
        group: collectives.ProcessGroup = None,
        constant_scheduler: bool = False,
        loss_in_output: bool = True,
    ) -> None:
        self.model, self.optimizer = _unwrapped(model), _innermost(optimizer)
        if self.model in _attached or self.optimizer in _attached:
            raise ValueError(
                "this model or optimizer is attached already. Detach that, and chain the two."
            )
        if (
            group is None
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            group = getattr(model, "process_group", dist.group.WORLD)
        self._group = group or None
        reshard(self.model)
        self._clock, hosted = hosted_by(tx.links)
        replaced = hosted.optimizer if hosted else None
        self.tx = from_links({key: link for key, link in tx.links.items() if key != replaced})
        _require_hostable(self.tx, self.model, self.optimizer)
        params, links = dict(self.model.named_parameters()), self.tx.links
        if state is None:
            given = {} if example is None else {"model": self.model, "example": example}
            state = self.tx.init(params, seed, **given)
        elif any(map(is_sharded, params.values())):
            on_weights = from_links({key: link for key, link in links.items() if not link.probes})
            state = _placed(state, on_weights.init(params))
        self.state = _copied({key: own for key, own in state.items() if key != replaced})
        check_state(links, dict(params), self.state)
        self._scheduled = param_groups.Scheduled(
            hosted, self.model, self.optimizer, constant_scheduler
        )
        self._learned = {
            n: x.clone().requires_grad_()
            for n, x in learned_tensors.learned(links, self.state).items()
        }
        self._stepper = Stepper(
            links, self.state, list(tx.links).index(replaced) if replaced else None
        )
        self._scopes = Scopes(links, self.state, self.model, self._learned)
        self._terms, self._applies = Terms(self._scopes), False
        self._terms.in_output = loss_in_output
        self._contexts, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._install()
        self._start()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def loss(self, loss: Tensor, share: Number = 1.0) -> Tensor:
        """`loss` with `share` of the chain's distillation and penalties, over the passes since the last.

        A `loss` in the model's output has them already.
        """
        return self._terms.added_to(loss, share)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """For code that reads the model's weights outside any `forward`: inside, they are the view."""
        return self._scopes.opened(self.model)

    def metrics(self) -> dict[str, float]:
        """As `sf.metrics`, with the learning rate if the recipe sets it."""
        rates = {"learning_rate": self._scheduled.rates[0]} if "lr" in self._scheduled.own else {}
        return {**metrics(self.tx, self.state), **rates}

    def finalize(self, *, partial: bool = False) -> Tree:
        """`sf.finalize` of the model's parameters and buffers, as they are now."""
        self._scopes.in_place.restore()
        params, buffers = self._scopes.params(), model_state.buffers(self.model)
        small = finalize(self.tx, params, self.state, buffers=buffers, partial=partial)
        return {_WRAPPERS.sub("", name): leaf for name, leaf in small.items()}

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that resuming needs, beside the model's and the optimizer's own."""
        moments = {name: self.optimizer.state.get(leaf, {}) for name, leaf in self._learned.items()}
        return _copied({"state": self.state, "moments": moments, "own": self._scheduled.own})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping) or set(saved) != {"state", "moments", "own"}:
            raise ValueError("this is not what handle.state_dict() returned. Pass that.")
        check_state(self.tx.links, self._scopes.params(), saved["state"])
        self.state.update(_copied(_placed(saved["state"], self.state)))
        self._scheduled.own = {
            key: saved["own"].get(key, own) for key, own in self._scheduled.own.items()
        }
        for name, value in learned_tensors.learned(self.tx.links, self.state).items():
            leaf = self._learned[name]
            leaf.detach().copy_(value)
            self.optimizer.state[leaf] = trees.map_tensors(
                lambda x: x.to(value.device if x.ndim == value.ndim else x.device, copy=True),  # noqa: B023
                saved["moments"][name],
            )
        self._start()

    def detach(self) -> None:
        """Remove every trace. The model keeps its zeros, and its weights are not rounded."""
        self._hooks.close()

    def _install(self) -> None:
        undo = self._hooks
        undo.enter_context(self.optimizer.register_step_pre_hook(self._on_step))
        undo.enter_context(self.optimizer.register_step_post_hook(self._after_step))
        if self._learned:
            undo.enter_context(param_groups.also_training(self.optimizer, self._learned))
            undo.enter_context(
                self.model.register_forward_pre_hook(OwnHook(self._follow_zero_grad))
            )
        if self._scopes.shards and any(link.view for link in self.tx.links.values()):
            self._scopes.in_place.install(self.model, undo)
        if self._group is not None:
            for leaf in self._learned.values():  # DDP knows only the model's own
                undo.enter_context(
                    leaf.register_hook(
                        lambda grad: collectives.all_reduce_mean({"": grad}, self._group)[""]
                    )
                )
        undo.callback(self._scopes.remove)
        undo.callback(self._scheduled.write, None)
        undo.callback(self._contexts.close)
        for part in (self.model, self.optimizer):
            _attached.add(part)
            undo.callback(_attached.discard, part)

    def _start(self) -> None:
        with torch.no_grad():
            self._stepper.start(self._scopes.params())
        self._await_forward()

    def _await_forward(self) -> None:
        self._scopes.reset()
        terms = self._terms
        terms.reset()
        if self._clock:
            self._scheduled.write(self.state[self._clock]["step"])
        if terms.needed or any(link.context for link in self.tx.links.values()):
            self._contexts.close()
            self._contexts.enter_context(enter_contexts(self.tx.links, self.state, terms.watched))
            if terms.needed:  # after the contexts' own hooks
                hook = OwnHook(terms.after_forward)
                self._contexts.enter_context(
                    self.model.register_forward_hook(hook, with_kwargs=True)
                )

    def _on_step(self, _: Optimizer, args: Any, kwargs: Any) -> Any:
        closure, self._applies = kwargs.get("closure", args[1] if len(args) > 1 else None), False
        if closure is None:
            return self._before_step()

        def then_links() -> Any:  # the gradients exist only once it has run
            loss = closure()
            if self._applies:
                self._add_penalties()
            else:
                self._before_step()
            return loss

        return args[:1], {**kwargs, "closure": then_links}

    @torch.no_grad()
    def _before_step(self) -> None:
        self._scopes.in_place.restore()
        if param_groups.is_idle(self.optimizer):
            return
        if not self._scopes.shards and any(map(is_sharded, self._scopes.params().values())):
            raise ValueError("the model was sharded after sf.attach. Shard it first.")
        self._scheduled.require_sole_say()
        if self._clock and (self._scheduled.found_new_groups() or self._scheduled.tolerated):
            self._scheduled.write(self.state[self._clock]["step"])
        if self._terms.needed and not self._terms.taken:
            raise ValueError(
                f"{self._terms.needed[0]} adds to the loss, and this step's loss went without. Before "
                "backward, write: loss = handle.loss(loss)"
            )
        if self._stepper.reads_gradients:
            param_groups.unscale(self.optimizer)
        self._add_penalties()
        if self._group is not None:
            device = next(self.model.parameters()).device
            self._scopes.seen = merge_across_ranks(
                self.tx.links, self._scopes.seen, self._group, device
            )
        self._stepper.before(self._scopes.params(), self._learned, self._scopes.seen)
        self._applies = True

    def _add_penalties(self) -> None:
        """Penalties on weights need no forward pass, so their gradients can be added now."""
        links = self.tx.links
        if self._terms.taken or not any(link.penalty for link in links.values()):
            return
        param_groups.unscale(self.optimizer)
        leaves = [
            x for x in (*self._scopes.params().values(), *self._learned.values()) if x.requires_grad
        ]
        with torch.enable_grad():
            state = learned_tensors.with_learned(links, self.state, self._learned)
            total = sum(
                penalties(links, compute_view(links, self._scopes.params(), state), state),
                torch.zeros(()),
            )
        grads = torch.autograd.grad(total, leaves, allow_unused=True) if total.requires_grad else ()
        for leaf, grad in zip(leaves, grads, strict=False):
            if grad is not None:
                leaf.grad = grad if leaf.grad is None else leaf.grad + grad

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        if self._applies:
            self._stepper.after(self._scopes.params(), self._learned, self._scopes.seen)
            self._await_forward()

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
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _innermost(optimizer: Any) -> Optimizer:
    """accelerate and Lightning wrap the optimizer that takes the step."""
    inner = getattr(optimizer, "optimizer", None)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"attach needs a torch.optim optimizer, not {type(optimizer).__name__}")
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _require_hostable(tx: Transform, model: nn.Module, optimizer: Optimizer) -> None:
    for key, link in tx.links.items():
        if link.stage in ("optimizer", "gate"):
            raise ValueError(
                f"{key} is the training loop's job here: it has its own optimizer, and accumulates or "
                "skips steps itself. Leave that link out of the chain."
            )
    own = set(model.parameters())
    if not any(leaf in own for group in optimizer.param_groups for leaf in group["params"]):
        raise ValueError(
            "the optimizer holds none of this model's parameters. Pass the pair that trains."
        )
