"""Reading from an export what each of its layers runs as."""

from __future__ import annotations

import torch
from torch import nn

from sparsefn.base.table import Table
from sparsefn.export.executorch.program import program_kernels
from sparsefn.export.torch.module import module_kernels


def kernels(fast: nn.Module | torch.export.ExportedProgram) -> Table:
    """Lists the kernel that each compressed layer of an exported module or program runs on.

    Args:
        fast: what `sf.export.module` or `sf.export.program` returned.

    Returns:
        A row for each weight, with its `layer`, `format` and `kernel`. Some rows have more: `fused`
        is what runs inside the layer's kernel, `reason` says why it has no faster one, and
        `unavailable` names the faster kernels that this build of torch lacks. For a module, the table
        describes its latest call.

    Raises:
        ValueError: if `fast` came from neither function.

    >>> model = torch.nn.Linear(64, 16)
    >>> tx = sf.prune(sf.weights(model), 0.9)
    >>> fast = sf.export.module(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> sf.export.kernels(fast).column("kernel")
    {'weight': 'csr'}
    """
    is_program = isinstance(fast, torch.export.ExportedProgram)
    table = program_kernels(fast) if is_program else module_kernels(fast)  # type: ignore[arg-type]
    if table is None:
        raise ValueError(
            "this did not come from sf.export.module or sf.export.program. Pass what they returned."
        )
    return table
