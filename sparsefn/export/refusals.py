"""What a target makes of each layer, and the error when it cannot express one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from sparsefn.base.table import Table
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed


def listed(
    model: nn.Module,
    leaves: dict[str, Any],
    judge: Callable[[str, Compressed], tuple[str, str | None]],
) -> Table:
    """`judge(name, leaf)` gives what the leaf becomes, and why it cannot, if so."""
    rows = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Compressed):
            kernel, refusal = judge(name, leaf)
            rows[name] = {
                "layer": type(model.get_submodule(name.rpartition(".")[0])).__name__,
                "format": leaf.format.name if leaf.format else "float",
                **({"kernel": kernel} if refusal is None else {"refused": refusal}),
            }
    return Table(rows, "Kernels")


def require_support(target: str, plan: Table) -> None:
    if refused := plan.column("refused"):
        name, cause = next(iter(refused.items()))
        raise ValueError(
            f"{target} cannot express {format_names(refused)}. For {name!r}, {cause}. "
            "sf.export.support lists every layer."
        )
