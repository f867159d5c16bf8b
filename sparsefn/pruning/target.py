"""What a pruner asks of a solver."""

from __future__ import annotations

from dataclasses import dataclass, field

from sparsefn.base.layout import Layout
from sparsefn.base.validation import require_within
from sparsefn.pruning.patterns import Pattern, require_pattern
from sparsefn.pruning.removal import Removal


@dataclass(frozen=True)
class MaskTarget:
    """In a link's `problem` hook: this weight is pruned, and a solver may refit what is left.

    If the solver chooses the mask, the link's `oneshot` hook finds it in `solved`, and must use it.
    For any other weight the hook chooses the mask itself.

    Attributes:
        sparsity: the share that a mask of the solver's choice must remove. With None, the link's own
            mask is kept. `sf.oneshot_checkpoint` needs a number. It runs no `oneshot` hook, so
            where its solver chooses no mask, it prunes by magnitude.
        pattern: the pattern that the solver's mask must have.
        layout: which axes of the weight are its outputs and inputs.
        removal: `sf.prune` sets it where it removes whole outputs or inputs, which the default solver
            ranks across all the layers that read them.

    >>> two_of_four = sf.MaskTarget(0.5, sf.patterns.n_of_m(2, 4))
    >>> problem = lambda params, state: {"weight": two_of_four}
    """

    sparsity: float | None = None
    pattern: Pattern = field(default_factory=Pattern)
    layout: Layout = field(default_factory=Layout)
    removal: Removal | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_within("sparsity", self.sparsity or 0, 0, 1)
        object.__setattr__(self, "pattern", require_pattern(self.pattern))
