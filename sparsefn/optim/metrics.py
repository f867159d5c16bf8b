"""Reading the numbers that links report, for logging."""

from __future__ import annotations

from typing import Any

import torch

from sparsefn.base.donated import require_not_donated
from sparsefn.base.trees import State, first_tensor
from sparsefn.base.validation import format_names
from sparsefn.core.state import FROZEN
from sparsefn.core.transform import Transform


def metrics(tx: Transform, state: State) -> dict[str, float]:
    """Reads the numbers that a chain reports, such as its learning rate and sparsity, for any logger.

    Args:
        tx: the chain.
        state: its state.

    Returns:
        A flat dict of Python numbers. If two links report the same name, the later one's is prefixed
        with its key, as in `prune_1/sparsity`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.prune("w", 0.5))
    >>> sf.metrics(tx, sf.oneshot(tx, {"w": torch.randn(2, 2)})[1])
    {'step': 0, 'learning_rate': 0.1, 'target_sparsity': 0.5, 'sparsity': 0.5, 'churn': 0.0}
    """
    if set(state) - {FROZEN} != set(tx.links):
        raise ValueError(
            f"the state holds {format_names(state)}, so it is from another chain than {tx}"
        )
    require_not_donated(first_tensor(state))
    found = link_metrics(tx, state)
    return {
        name: value.item() if torch.is_tensor(value) else value for name, value in found.items()
    }


def link_metrics(tx: Transform, state: State) -> dict[str, Any]:
    """What `metrics` returns, but with tensors left as tensors."""
    return merged_metrics(
        {k: link.metrics(state[k]) for k, link in tx.links.items() if link.metrics}
    )


def merged_metrics(by_key: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Flattens `{link key: metrics}`. A repeated name gets its link's key, and `step` appears once."""
    found: dict[str, Any] = {}
    for key, figures in by_key.items():
        for name, value in figures.items():
            found.setdefault(f"{key}/{name}" if name in found and name != "step" else name, value)
    return found
