"""The user's documents as the model will meet them: in windows of tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsefn.cli.records import Chat, Document, size_of
from sparsefn.models.tokenizer import chat_text, start_tokens, tokens_of

T = TypeVar("T")

_PIECE = 2**17  # characters that are tokenized at once. A tokenizer takes 100 bytes for each token.
_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN = 2**21, 16  # to tokenize, for windows to be chosen among
_MOST_TESTS = 32


def windows_of(
    tokenizer: Any, documents: Sequence[Document], length: int, wanted: int
) -> list[Tensor]:
    """The documents end to end, in windows of `[1, length]` tokens. The last may be shorter.

    Each document and each window begins with BOS, if the model's texts do. Of far more text than
    `wanted` windows hold, pieces from all over are taken.
    """
    pieces = [piece for document in documents for piece in _pieces(document, len(documents) == 1)]
    size = sum(size_of(piece) for piece, _ in pieces)
    enough = max(_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN * wanted * length)
    start = start_tokens(tokenizer)
    windows: list[Tensor] = []
    window: list[int] = []
    for piece, is_first in spread(pieces, len(pieces) * enough // size + 1):
        tokens = _tokens(tokenizer, piece)
        has_own_bos = bool(tokens) and tokens[0] == tokenizer.bos_token_id
        if is_first and not has_own_bos:
            tokens = start + tokens
        opening, at = tokens[:1] if has_own_bos and isinstance(piece, Chat) else start, 0
        while at < len(tokens):
            if not window and tokens[at : at + 1] != opening[:1]:
                window += opening[: length - 1]
            taken = tokens[at : at + length - len(window)]
            window, at = window + taken, at + len(taken)
            if len(window) == length:
                windows.append(torch.tensor([window]))
                window = []
    return [*windows, torch.tensor([window])] if len(window) > 1 else windows


def split_windows(
    windows: list[Tensor], samples: int, length: int, source: str
) -> tuple[list[Tensor], list[Tensor]]:
    """Whole windows to calibrate on, and others to test on, both spread over the text."""
    whole = [window for window in windows if window.numel() == length]
    if len(whole) < 2:
        raise ValueError(
            f"{source} has {sum(map(torch.numel, windows))} tokens, too few. Pass more text, or a "
            "lower --length."
        )
    tests = min(_MOST_TESTS, samples, len(whole) // 2)
    chosen = spread(whole, samples + tests)
    test_indices = {at * len(chosen) // tests for at in range(tests)}
    calibration = [window for at, window in enumerate(chosen) if at not in test_indices]
    return calibration, [chosen[at] for at in sorted(test_indices)]


def spread(items: Sequence[T], count: int) -> list[T]:
    """`count` of the items at even steps, or all if there are no more."""
    count = min(count, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def _pieces(document: Document, is_alone: bool) -> Iterator[tuple[Document, bool]]:
    """A long text cut at the starts of lines, each piece with whether it is the first."""
    if not isinstance(document, str):
        yield document, True
        return
    text, at = document if is_alone else document + "\n\n", 0
    while at < len(text):
        end = at + _PIECE
        if end < len(text):
            end = (
                max(text.rfind("\n", at, end) + 1, 0) or max(text.rfind(" ", at + 1, end), 0) or end
            )
        yield text[at:end], at == 0
        at = end


def _tokens(tokenizer: Any, document: Document) -> list[int]:
    if isinstance(document, list):
        if not 0 <= min(document) <= max(document) < len(tokenizer):
            raise ValueError(
                f"the data holds tokens from {min(document)} to {max(document)}, and the model's "
                f"tokenizer has {len(tokenizer)}. Pass texts, or this tokenizer's tokens."
            )
        return document
    text = chat_text(tokenizer, document.messages) if isinstance(document, Chat) else document
    return tokens_of(tokenizer, text)
