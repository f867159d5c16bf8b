"""What a link declares about itself, so that no driver has to look inside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from sparsefn.base.schedules import Schedule
from sparsefn.formats.format import Format

OTHERS = "*"
"""In `HostSettings.schedules`, the parameter groups that no other key names."""


@dataclass(frozen=True)
class HostSettings:
    """What a recipe asks of an optimizer, in a form that one of torch.optim can follow too.

    Attributes:
        schedules: for "lr" and "weight_decay", a schedule by group number or by selector. They read
            the link's `state["step"]`. Where one gives NaN, the optimizer keeps its own value.
        optimizer: the key of the link that a torch.optim optimizer takes the place of.
    """

    schedules: Mapping[str, Mapping[int | str, Schedule]]
    optimizer: str | None


@dataclass(frozen=True)
class Traits:
    """Facts about a link that its hooks do not show. The defaults are always safe.

    The link's stage switches on those of the first five that it implies.

    Attributes:
        on_gradients: it helps to turn gradients into updates, so it is also given the tensors that
            other links learn. Implied by "gate", "gradient", "optimizer" and "any".
        is_optimizer: it takes gradients and returns steps. Implied by "optimizer".
        may_optimize: it might do that. Implied by "optimizer" and "any".
        training_only: it only shapes the loss, so evaluation leaves it out. Implied by "penalty".
        compresses: it prunes or quantizes, so `sf.oneshot` raises if only training would do its work.
            Implied by "prune" and "quantize".
        passes_updates: `update` returns the updates without reading them, and keeps none of its
            arguments. If it takes `viewed`, it reads the weights only from there. `sf.attach` then need
            not copy the weights at each step.
        straight_through: the gradient of its view is the identity, so the view can be written into
            the shards of FSDP.
        rescales: its view multiplies each weight by a factor that does not depend on that weight,
            so a solver can work back from the view.
        activation_formats: the formats that it rounds layers' inputs to, which the default of
            `sf.oneshot` prepares a language model for.
        sparsity_schedules: the sparsities that it aims for at each step, for `sparsefn recipe plot`.
        host: the learning rates and weight decays that a recipe sets.

    >>> counting = sf.Transform(
    ...     lambda params: {"step": torch.tensor(0)},
    ...     lambda updates, state, params: (updates, {"step": state["step"] + 1}),
    ...     traits=sf.Traits(passes_updates=True),
    ... )
    """

    on_gradients: bool = False
    is_optimizer: bool = False
    may_optimize: bool = False
    training_only: bool = False
    compresses: bool = False
    passes_updates: bool = False
    straight_through: bool = False
    rescales: bool = False
    sparsity_schedules: tuple[Schedule, ...] = ()
    host: HostSettings | None = None
    activation_formats: tuple[Format, ...] = ()
