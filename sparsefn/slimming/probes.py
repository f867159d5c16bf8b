"""Small pieces of the calibration data, on which to try many versions of a model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from sparsefn.base.trees import tensors
from sparsefn.models.batches import Call
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.oneshot.calibration import Calibration, ordered_by_content

_TOKENS = 256  # in a piece of text, where each one is predicted
_TOKENS_FOR_A_SAMPLE = 16  # as which a picture counts
_SPARSER = 4  # another model has fewer outputs for each token, and so needs more tokens


def probes(data: Calibration, sizes: tuple[int, ...]) -> list[list[Call]]:
    """Lists of calls, each worth about so many tokens of a language model, while the data lasts.

    The user's calls and the model's own text take turns.
    """
    is_language = is_causal_language_model(data.model)
    kinds = [ordered_by_content(data.given), ordered_by_content(data.own)]
    calls = (call for pair in itertools.zip_longest(*map(_spread, kinds)) for call in pair if call)
    found: list[list[Call]] = []
    for size in sizes:
        some, left = [], size * (1 if is_language else _SPARSER)
        while left > 0 and (call := next(calls, None)):
            some.append(_piece(call) if is_language else call)
            left -= _tokens(some[-1])
        found += [some] if some else []
    return found


def _spread(calls: list[Call]) -> Iterator[Call]:
    """In an order of which every beginning is spread over the whole."""
    places = sorted(range(len(calls)), key=lambda at: (0.5 + 0.618034 * at) % 1)
    return (calls[at] for at in places)


def _piece(call: Call) -> Call:
    """The first tokens of a call that has nothing but text."""
    args, kwargs = call
    others = kwargs.keys() - {"input_ids", "attention_mask", "labels"}
    ids = args[0] if len(args) == 1 else None if args else kwargs.get("input_ids")
    if others or getattr(ids, "ndim", 0) != 2:
        return call
    return (), {"input_ids": ids[: max(1, _TOKENS // ids.shape[1]), :_TOKENS]}  # type: ignore[index, union-attr]


def _tokens(call: Call) -> int:
    first = next(iter(tensors(call).values()))
    return len(first) * _TOKENS_FOR_A_SAMPLE if first.is_floating_point() else first.numel()
