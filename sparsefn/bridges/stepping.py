"""The hooks on `optimizer.step()`: which calls make one update, and what happens around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base.collectives import ProcessGroup
from sparsefn.base.masks import has_nonzero_pruned
from sparsefn.base.norms import global_norm
from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import format_names
from sparsefn.bridges import host
from sparsefn.bridges.forward import ViewedForward
from sparsefn.bridges.loss_terms import LossTerms
from sparsefn.bridges.optimizer import HostedUpdate
from sparsefn.bridges.param_groups import ScheduledGroups
from sparsefn.bridges.writes import WriteDetector
from sparsefn.core import learned_tensors
from sparsefn.core.phases import check_state, compute_view, merge_across_ranks, penalties
from sparsefn.torch_compat.autograd import write_stamps


class StepHooks:
    """An update begins before the first optimizer's step, and ends after the last one's.

    If some optimizer takes no step, the update ends when the model next runs, or when another steps again.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        update: HostedUpdate,
        forward: ViewedForward,
        terms: LossTerms,
        scheduled: ScheduledGroups,
        group: ProcessGroup,
        on_updated: Callable[[], None],
    ) -> None:
        self._optimizers, self._update, self._forward = optimizers, update, forward
        self._terms, self._scheduled, self._group = terms, scheduled, group
        self._on_updated = on_updated
        self._searching = [one for one in optimizers if host.searches_along_a_line(one)]
        self._searched_masks: Leaves = {}
        self._stepped: list[Optimizer] = []
        self._gradient_norms: dict[Optimizer, Tensor] = {}
        self._all_attached = False
        self._stamps: list[int] = []
        self._writes: WriteDetector | None = None

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if optimizer in self._stepped:
            self.end_update()
        if closure is None:
            return self._join_update(optimizer)

        def then_links() -> Any:  # the gradients exist only once it has run
            loss = closure()
            if optimizer not in self._stepped:
                self._join_update(optimizer)
            return loss

        if optimizer not in self._searching:
            return args[:1], {**kwargs, "closure": then_links}
        with torch.enable_grad():
            then_links()
        self._prepare_search(optimizer)
        return args[:1], {**kwargs, "closure": lambda: self._evaluate_trial(closure)}

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if len(self._stepped) == len(self._optimizers):
            self.end_update()
        elif self._stepped:
            self._update.between_optimizers(self._forward.params())

    def before_forward(self, model: nn.Module, *_: Any) -> None:
        """Ends an update that some optimizer took no part in, and masks what the user has written."""
        if torch.compiler.is_compiling() or self._forward.is_open:
            return
        if self._stepped and self._stepped[-1] not in self._searching:
            self.end_update()
        self._follow_new_layers()
        leaves = self._masked_parameters()
        if model.training and torch.is_grad_enabled():  # such a pass must stay cheap
            written = write_stamps(leaves.values()) != self._stamps
        else:
            written = self._writes is None or self._writes.found(leaves)
        if written:
            self._restore_zeros()

    def settle(self) -> None:
        """Leaves the model as the chain wants it, whatever the loop did last."""
        self.end_update()
        self._follow_new_layers()
        self._restore_zeros()

    def finish(self) -> None:
        """`settle` for the parameters that were attached, even if layers were replaced since."""
        self.end_update()
        if not any(leaf.is_meta for leaf in self._forward.params().values()):
            self._restore_zeros()

    def _follow_new_layers(self) -> None:
        forward = self._forward
        if forward.has_new_layers():
            check_state(forward.links, dict(forward.model.named_parameters()), forward.state)
            forward.follow_new_layers()
            self._all_attached = False
            self._restore_zeros()

    @torch.no_grad()
    def _restore_zeros(self) -> None:
        """Masks the parameters that have been written to, as by swapping an average in."""
        masks = self._update.masks
        leaves = self._masked_parameters()
        for name, leaf in leaves.items():
            if has_nonzero_pruned(leaf, masks.by_leaf[name]):
                masks.apply({name: leaf})
        self._stamps, self._writes = write_stamps(leaves.values()), WriteDetector(leaves)

    def _masked_parameters(self) -> Leaves:
        """A functional call puts other tensors in the module, and those are not ours to change."""
        params = {} if self._forward.shards else self._forward.params()
        names = self._update.masks.by_leaf
        return {n: x for n, x in params.items() if n in names and isinstance(x, nn.Parameter)}

    def end_update(self) -> None:
        if self._stepped:
            self._stepped, forward = [], self._forward
            with torch.no_grad():
                self._update.after(forward.params(), forward.learned, forward.seen)
            self._stamps, self._writes = write_stamps(self._masked_parameters().values()), None
            self._on_updated()

    @torch.no_grad()
    def _join_update(self, optimizer: Optimizer) -> None:
        self._forward.in_place.restore()
        if host.is_idle(optimizer):
            return
        if not self._stepped:
            self._begin_update(optimizer)
        elif optimizer in self._gradient_norms:
            self._require_gradients_as_read(optimizer)
        self._stepped.append(optimizer)

    def _begin_update(self, first: Optimizer) -> None:
        forward, terms = self._forward, self._terms
        params = forward.params()
        if not forward.shards and any(map(is_sharded, params.values())):
            raise ValueError("the model was sharded after sf.attach. Shard it first.")
        self._require_no_other_optimizer(params)
        self._scheduled.before_step()
        if terms.needed and not terms.taken:
            raise ValueError(
                f"{terms.needed[0]} adds to the loss, and this step's loss went without. Before "
                "backward, write: loss = handle.loss(loss)"
            )
        touches_gradients = self._update.reads_gradients or self._owes_penalties
        if touches_gradients:
            host.unscale(first)
        self._add_penalties()
        if self._group is not None:
            device = next(iter(params.values())).device
            forward.seen = merge_across_ranks(forward.links, forward.seen, self._group, device)
        self._update.before(params, forward.learned, forward.seen)
        later = [one for one in self._optimizers if one is not first and touches_gradients]
        self._gradient_norms = {one: global_norm(host.gradients_of(one)) for one in later}

    @property
    def _owes_penalties(self) -> bool:
        return not self._terms.taken and any(link.penalty for link in self._forward.links.values())

    def _add_penalties(self) -> Tensor | None:
        """Penalties on weights need no forward pass, so their gradients can be added at the step."""
        if not self._owes_penalties:
            return None
        forward = self._forward
        links, params = forward.links, forward.params()
        leaves = [x for x in (*params.values(), *forward.learned.values()) if x.requires_grad]
        with torch.enable_grad():
            state = learned_tensors.with_learned(links, forward.state, forward.learned)
            total = sum(
                penalties(links, compute_view(links, params, state), state), torch.zeros(())
            )
        grads = torch.autograd.grad(total, leaves, allow_unused=True) if total.requires_grad else ()
        for leaf, grad in zip(leaves, grads, strict=False):
            if grad is not None:
                leaf.grad = grad if leaf.grad is None else leaf.grad + grad
        return total.detach()

    @torch.no_grad()
    def _prepare_search(self, optimizer: Optimizer) -> None:
        """The curvature that was gathered under other masks would lead off these."""
        masks, old = self._update.masks.by_leaf, self._searched_masks
        if old and not all(m is old[n] or torch.equal(m, old[n]) for n, m in masks.items()):
            optimizer.state.clear()
        self._searched_masks = masks

    def _evaluate_trial(self, closure: Callable[[], Any]) -> Any:
        """The whole objective and its gradient, as functions of the weights that are not pruned."""
        forward, masks = self._forward, self._update.masks
        params = forward.params()
        masks.apply(params)
        self._terms.reset()
        loss = closure()
        with torch.no_grad():
            penalty = self._add_penalties()
            self._update.transform_gradients(params, forward.learned, forward.seen)
            masks.apply({name: x.grad for name, x in params.items() if x.grad is not None})
        return loss if penalty is None else loss + penalty

    def _require_gradients_as_read(self, optimizer: Optimizer) -> None:
        scaled = getattr(optimizer, "grad_scale", None) is not None
        norm = global_norm(host.gradients_of(optimizer))
        if scaled or not torch.allclose(norm, self._gradient_norms[optimizer], equal_nan=True):
            raise ValueError(
                "the chain reads all gradients at the first optimizer's step, and those of "
                f"{type(optimizer).__name__} have changed since. Unscale and clip all of them before "
                "any step: with a GradScaler, call scaler.unscale_ on each optimizer first."
            )

    def _require_no_other_optimizer(self, params: Leaves) -> None:
        """Links that read the optimizer's step would miss that of one which is not attached."""
        if self._all_attached or not self._update.reads_steps:
            return
        known = {leaf for one in self._optimizers for leaf in host.parameters_of(one)}
        masks = {n: m for n, m in self._update.masks.by_leaf.items() if params[n] not in known}
        self._all_attached = not masks
        trained = [name for name in masks if params[name].grad is not None]
        if strays := [name for name in trained if has_nonzero_pruned(params[name], masks[name])]:
            raise ValueError(
                f"{format_names(strays)} are pruned, and are trained by an optimizer that is not "
                "attached. Pass all of them: sf.attach(tx, model, [first, second])."
            )
