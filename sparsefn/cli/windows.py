"""Windows of tokens as the model will meet them: from the user's documents, or written by the model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsefn.cli.language_model import sample_text
from sparsefn.cli.records import Chat, Document, size_of
from sparsefn.models.runner import Runner
from sparsefn.oneshot.self_generation import Script, Turn, end_tokens, written

T = TypeVar("T")

_PIECE = 2**17  # characters that are tokenized at once. A tokenizer takes 100 bytes for each token.
_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN = 2**21, 16  # to tokenize, for windows to be chosen among
_MOST_TESTS = 32
_OWN_LENGTH = 128  # short texts keep the KV cache small, and cover more subjects
_CHAT_SHARE = 2  # one of the model's own texts in so many
_MARK = "sparsefnmark"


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
    start = _start_tokens(tokenizer)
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


def own_windows(
    runner: Runner, tokenizer: Any, counts: Sequence[int], length: int, seed: int
) -> list[list[Tensor]]:
    """For each of `counts`, text that the model writes, of as many tokens as so many windows hold.

    Each text follows a random first token. If the model has a chat template, every other one is a
    chat in which it speaks for the user too.
    """
    short = min(length, _OWN_LENGTH)
    sizes = [-(-count * length // short) for count in counts]
    generator = torch.Generator().manual_seed(seed)
    vocabulary = runner.model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    special = {at for at, token in tokenizer.added_tokens_decoder.items() if token.special}
    special.update(tokenizer.all_special_ids)
    ordinary = [token for token in range(min(len(tokenizer), vocabulary)) if token not in special]
    firsts = torch.randint(len(ordinary), (sum(sizes),), generator=generator).tolist()
    start, chat = _start_tokens(tokenizer), _chat_script(tokenizer, short)
    scripts = [
        chat if chat and at % _CHAT_SHARE else Script([*start, ordinary[first]])
        for at, first in enumerate(firsts)
    ]
    ends = {*end_tokens(runner.model), *filter(lambda t: t is not None, [tokenizer.eos_token_id])}
    ends.update(
        turn.closing[0] for turn in (chat.turns if chat else ()) if turn.closing[0] in special
    )
    banned = (special - ends).union(range(len(tokenizer), vocabulary))
    text = written(runner, scripts, short, generator, ends=sorted(ends), banned=sorted(banned))
    return [list(part.split(length // short)) for part in text.split(sizes)]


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
    text = _chat_text(tokenizer, document.messages) if isinstance(document, Chat) else document
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text: BOS, or nothing."""
    text = sample_text(tokenizer)
    marked, bare = tokenizer(text).input_ids, tokenizer(text, add_special_tokens=False).input_ids
    return list(marked[: marked.index(bare[0])]) if bare and bare[0] in marked else []


def _chat_text(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """A chat through the template. A model that has none gets the messages as paragraphs."""
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in messages)
    failure: Exception | None = None
    for form in _forms(messages):
        try:
            text = str(tokenizer.apply_chat_template(form, tokenize=False))
        except Exception as error:  # a template raises what it likes
            failure = failure or error
            continue
        if any(message["content"].strip()[-20:] in text for message in messages):
            return text
    raise ValueError(
        f"the model's chat template cannot write the chat that begins {messages[0]['content'][:40]!r} "
        f"({failure or 'it leaves every message out'}). Mend that chat, or pass plain text."
    )


def _forms(messages: list[dict[str, Any]]) -> Iterable[list[dict[str, Any]]]:
    """The chat as it is, and then as the templates that refuse that want it."""
    forms = [messages]
    if len(messages) > 1 and messages[0]["role"] == "system":  # Gemma's has no such role
        content = f"{messages[0]['content']}\n\n{messages[1]['content']}"
        forms.append([{**messages[1], "content": content}, *messages[2:]])
    yield from forms
    for form in forms:  # those of multimodal models take a list of parts
        yield [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in form]


def _chat_script(tokenizer: Any, length: int) -> Script | None:
    """The template's own tokens around the turns, as it writes them around marks."""
    if not tokenizer.chat_template:
        return None
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": f"{_MARK}{at}"} for at, role in enumerate(roles)]
    parts = re.split(rf"{_MARK}\d", _chat_text(tokenizer, messages))
    if len(parts) <= len(roles):
        return None  # it writes no chat of several turns
    # A space before a message belongs to that message's first token.
    opening, asked, answered = (_tokens(tokenizer, part.rstrip(" ")) for part in parts[:3])
    if opening[:1] != [tokenizer.bos_token_id]:
        opening = _start_tokens(tokenizer) + opening
    if len(opening) > length // 2:  # a long system prompt would leave the model nothing to write
        opening = opening[:1] + opening[len(opening) - length // 4 :]
    if not (opening and asked and answered):
        return None
    return Script(opening, [Turn(max(1, length // 4), asked), Turn(length, answered)])
