"""The residual stream: the leaves that write to it and read from it, if it can be rotated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from sparsefn.models.graph import Operation
from sparsefn.oneshot.structure import MOVING, NORMS, PRODUCT, SUM, Gain, gain_of, value_users

_LINEAR = MOVING | SUM | {"sub", "__sub__", "neg", "sum", "mean", "cat", "index_add_"}
_SCALING = PRODUCT | {"mul_", "div", "__truediv__"}
_SQUARES = ("pow", "__pow__", "square")
_STATISTICS = ("mean", "sum", "var", "norm")


class NotRotatable(Exception):
    """Says why the stream must stay as it is."""


@dataclass
class Stream:
    """Everything that has to turn with the stream.

    Attributes:
        writers: the layers whose outputs are added to it.
        added: the leaves that are added to it as they are: embeddings, and biases.
        readers: the layers that read it, by the gain and any bias of the norm between.
    """

    width: int
    writers: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)
    readers: dict[tuple[Gain, ...], list[Operation]] = field(default_factory=dict)


def residual_stream(operations: list[Operation]) -> Stream:
    """Spreads from the first residual sum, through all that commutes with a rotation."""
    start = next((operation for operation in operations if operation.kind == "add"), None)
    if start is None:
        raise NotRotatable("there is none")
    stream, seen, waiting = Stream(start.shapes[-1][-1]), {start}, [start]
    while waiting:
        operation = waiting.pop()
        for other in (*_sources(operation, stream), *_users(operation, stream)):
            if other not in seen:
                seen.add(other)
                waiting.append(other)
    read = {reader.weight for readers in stream.readers.values() for reader in readers}
    if tied := read & stream.added:
        raise NotRotatable(f"the head is tied to {min(tied)!r}")
    return stream


def _sources(operation: Operation, stream: Stream) -> Iterator[Operation]:
    """The operations before this one that carry the stream too. It notes the leaves among them."""
    if operation.name == "embedding" and operation.leaves:
        stream.added.update(operation.leaves)
        return
    if _is_linear_layer(operation):
        stream.writers.add(operation.weight)
        stream.added.update(name for name in operation.leaves if name != operation.weight)
        return
    if operation.name in ("zeros_like", "new_zeros", "zeros"):  # what experts add their outputs to
        return
    pairs = list(zip(operation.operands, operation.shapes, strict=False))
    if operation.name in MOVING or operation.name == "index_add_":
        del pairs[1 : None if operation.name in MOVING else 2]  # their indices
    wide = [operand for operand, shape in pairs if shape[-1:] not in ((), (1,))]
    commutes = operation.name in _LINEAR or (operation.name in _SCALING | NORMS and len(wide) == 1)
    if gains := gain_of(operation):
        raise NotRotatable(f"the gain {gains[0].name!r} has no layers to fold into")
    if not commutes or any(shape[-1:] not in ((), (1,), (stream.width,)) for _, shape in pairs):
        raise NotRotatable(f"it goes through {operation.name}")
    for operand in wide:
        if isinstance(operand, str):
            stream.added.add(operand)
        elif operand is not None:
            yield operand
        else:
            raise NotRotatable("it takes in the model's input, or a buffer")


def _users(operation: Operation, stream: Stream) -> Iterator[Operation]:
    """The operations after this one that carry the stream too. It notes the readers among them."""
    for user in value_users(operation):
        if user is None:
            raise NotRotatable("it is the model's output")
        if _is_linear_layer(user):
            stream.readers.setdefault((), []).append(user)
        elif (gains := gain_of(user)) and (readers := _only_readers(user)):
            stream.readers[tuple(gains)] = readers
        elif not _is_statistic(user):
            yield user


def _only_readers(operation: Operation) -> list[Operation]:
    """The layers that read this result, or none if anything else does."""
    found = []
    for user in value_users(operation):
        more = [user] if user and _is_linear_layer(user) else []
        if user and user.name in MOVING and user.shapes[-1][-1:] == operation.shapes[-1][-1:]:
            more = _only_readers(user)
        if not more:
            return []
        found += more
    return found


def _is_linear_layer(operation: Operation) -> bool:
    return operation.kind == "output" and not operation.name.startswith("conv")


def _is_statistic(operation: Operation) -> bool:
    """Whether this is the mean or the size of each row, which a rotation keeps."""
    if operation.name in _SQUARES and operation.only_user:
        operation = operation.only_user
    return operation.name in _STATISTICS and operation.shapes[-1][-1:] == (1,)
