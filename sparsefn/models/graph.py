"""What one run of a model shows: its operations in order, which of them fuse, and its sites."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base.trees import Leaves
from sparsefn.models.batches import Call, batch_arguments
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import Runner
from sparsefn.models.tap import tensors_in


@dataclass(eq=False)
class Operation:
    """One call. `operands` are the calls that made its tensors, or the names of leaves, or None."""

    name: str
    label: str | None
    operands: list[Operation | str | None]
    shapes: list[tuple[int, ...]]  # of the operands, then of the result
    users: list[Operation | None]  # None is the model's output
    parts: list[int] = field(default_factory=list)  # which result of its call each operand is

    @property
    def site(self) -> str | None:
        return None if self.label is None or ":~" in self.label else self.label

    @property
    def kind(self) -> str:
        """For a layer "output", else "add", "matmul", "relu" or "batch_norm", or "" if it has no site."""
        return re.sub(r"\d+$", "", (self.site or "").rpartition(":")[2])

    @property
    def weight(self) -> str:
        return (self.site or "").rpartition(":")[0]

    @property
    def leaves(self) -> list[str]:
        """The names of the parameters among the operands."""
        return [operand for operand in self.operands if isinstance(operand, str)]

    @property
    def only_user(self) -> Operation | None:
        return self.users[0] if len(self.users) == 1 else None

    def fused(self) -> list[Operation]:
        """This and what one kernel runs with it: a BatchNorm after a layer, then a ReLU."""
        chain = [self]
        # A BatchNorm works along the second axis, which must hold the layer's outputs.
        normed = self.kind == "output" and (
            self.name.startswith("conv") or len(self.shapes[-1]) == 2
        )
        for kind in ("batch_norm", "relu") if normed else ("relu",):
            if (user := chain[-1].only_user) and user.kind == kind:
                chain.append(user)
        return chain


class _Recorder:
    """Turns what a tap traces into operations."""

    def __init__(self, leaves: Leaves) -> None:
        self.operations: list[Operation] = []
        self.makers: Any = WeakIdKeyDictionary()
        self.parts: Any = WeakIdKeyDictionary()
        for name, leaf in leaves.items():
            self.makers[leaf] = name

    def trace(self, name: str, label: str | None, operands: list[Tensor], out: Any) -> None:
        if results := tensors_in([out]):
            shapes = [tuple(tensor.shape) for tensor in [*operands, results[0]]]
            makers, parts = map(self.makers.get, operands), [self.parts.get(x, 0) for x in operands]
            operation = Operation(name, label, list(makers), shapes, [], parts)
            if (
                operation.site is None
                and operands
                and results[0] is operands[0]
                and name[-1] != "_"
            ):
                return  # such as dropout in eval mode
            _note_use(operation.operands, operation)
            self.operations.append(operation)
            for part, result in enumerate(results):
                self.makers[result], self.parts[result] = operation, part

    def finished(self, out: Any) -> list[Operation]:
        _note_use([self.makers.get(result) for result in output_tensors(out).values()], None)
        return self.operations


def trace_operations(model: nn.Module, example: Any, *, training: bool = False) -> list[Operation]:
    """The operations of `model` on one batch. With `training`, only its norms are in eval mode."""
    if any(hasattr(module, "unshard") for module in model.modules()):
        raise ValueError(
            "an example cannot be followed through FSDP. Call tx.init(params, model=model, "
            "example=batch) before you shard the model, and pass that as state= to sf.attach."
        )
    call = batch_arguments(example)
    return record_operations(Runner.of(model), call, training=training, opens_attention=True)


def record_operations(runner: Runner, call: Call, **options: bool) -> list[Operation]:
    """The operations of `runner.run(call, **options)`, in order."""
    recorder = _Recorder(dict(runner.model.named_parameters()))
    return recorder.finished(runner.run(call, recorder.trace, **options))


def fused_chains(operations: list[Operation]) -> dict[str, list[Operation]]:
    """By site, what fuses wherever that layer or add runs."""
    calls = collections.defaultdict(list)
    for operation in operations:
        if operation.site and operation.kind in ("output", "add"):
            calls[operation.site].append(operation.fused())
    return {
        site: first if all(_outline(first) == _outline(other) for other in others) else first[:1]
        for site, (first, *others) in calls.items()
    }


def _outline(chain: list[Operation]) -> list[Any]:
    return [(op.site, op.leaves) for op in chain]


def _note_use(operands: list[Operation | str | None], user: Operation | None) -> None:
    for operand in operands:
        if isinstance(operand, Operation):
            operand.users.append(user)
