"""A state's figures, for any logger."""

from __future__ import annotations

from typing import Any

import torch

from sparsefn.base.trees import State
from sparsefn.base.validation import format_names
from sparsefn.core.state import FROZEN
from sparsefn.core.transform import Transform


def metrics(tx: Transform, state: State) -> dict[str, float]:
    """A flat dict of plain numbers. Where two links report one name, the later ones add their key.

    >>> tx = sf.chain(sf.sgd(0.1), sf.prune("w", 0.5))
    >>> sf.metrics(tx, sf.oneshot(tx, {"w": torch.randn(2, 2)})[1])
    {'step': 0, 'learning_rate': 0.1, 'target_sparsity': 0.5, 'sparsity': 0.5, 'churn': 0.0}
    """
    if set(state) - {FROZEN} != set(tx.links):
        raise ValueError(
            f"the state holds {format_names(state)}, so it is from another chain than {tx}"
        )
    found = link_metrics(tx, state)
    return {
        name: value.item() if torch.is_tensor(value) else value for name, value in found.items()
    }


def link_metrics(tx: Transform, state: State) -> dict[str, Any]:
    return merged_metrics(
        {k: link.metrics(state[k]) for k, link in tx.links.items() if link.metrics}
    )


def merged_metrics(by_key: dict[str, dict[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, figures in by_key.items():
        for name, value in figures.items():
            found.setdefault(f"{key}/{name}" if name in found and name != "step" else name, value)
    return found
