"""Calibration text that a language model writes itself: what kinds, and how much."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import collectives
from sparsefn.base.progress import logging_every_stage, print_line
from sparsefn.models import huggingface
from sparsefn.models.tokenizer import (
    chat_text,
    known_tokens,
    special_tokens,
    start_tokens,
    stored_tokenizer,
    tokens_of,
)
from sparsefn.oneshot import openings
from sparsefn.oneshot.calibration import Blend, Calibration
from sparsefn.oneshot.decoding import Script, Turn, written

_LENGTH = 128  # short texts keep the KV cache small, and cover more subjects
_PROMPT_SHARE = 8  # a piece of the user's text is one part in so many of its continuation
_ROWS_IN_A_CALL = _FEWEST_CALLS = 8
_ENOUGH, _PLENTY = 2**14, 2**18  # tokens
_MARK = "sparsefnmark"


def blended(data: Calibration, multiple: float, seed: int, tokenizer: Any = None) -> Calibration:
    """`data` with text that its model writes, `multiple` times as much as the user gave.

    Few tokens count as enough, and very many as plenty. With none, the model writes those too.
    A finished blend stays as it is, but for a `multiple` of 0, which keeps to the user's calls.
    """
    if data.given and not multiple:
        return data.holding(Blend(data.given, ())) if data.own else data
    if data.own or not huggingface.is_causal_language_model(data.model):
        return data
    width = getattr(huggingface.text_config(data.model), "hidden_size", None) or _ENOUGH
    enough = min(_ENOUGH, max(256, width**2 // 16))  # a narrow model has little to estimate
    tokens = multiple * min(max(enough, len(data.given_tokens)), _PLENTY)
    try:
        text = own_text(data, math.ceil(tokens + enough * (not data.given)), seed, tokenizer)
    except CannotWrite as error:
        if not data.given:
            raise
        with logging_every_stage():
            print_line(f"Calibrating on the batches alone: {error}")
        return data
    return data.holding(Blend(data.given, text))


class CannotWrite(ValueError):
    """The model does not run on tokens alone, or gives no probabilities."""


def own_text(
    data: Calibration, tokens: int, seed: int, tokenizer: Any = None, longest: int = _LENGTH
) -> list[Tensor]:
    """At least so many tokens of the dense model's own, as batches `[texts, length]` on the CPU.

    If they outnumber the user's, some continue pieces of those, to keep that kind at half of all.
    """
    length = huggingface.usable_length(data.model, min(longest, _LENGTH, 2 * math.isqrt(tokens)))
    count, generator = math.ceil(tokens / length), torch.Generator().manual_seed(seed)
    tokenizer = stored_tokenizer(data.model) if tokenizer is None else _text_tokenizer(tokenizer)
    failure, text = "", torch.zeros(0)
    try:
        scripts, ends, banned = _scripts(data, tokenizer, count, length, generator)
        draws = torch.rand(count, length, generator=generator, device="cpu")
        text = written(data, scripts, draws, ends=sorted(ends), banned=sorted(banned))
    except Exception as error:  # a model may raise anything at inputs that it is not made for
        failure = str(error) or type(error).__name__
    if data.group is not None:
        failure = max(collectives.all_gather_text(failure, data.group))
    if failure:
        raise CannotWrite(f"{type(data.model).__name__} cannot write calibration text: {failure}")
    return list(data.total(text).split(max(1, min(_ROWS_IN_A_CALL, count // _FEWEST_CALLS))))


def _text_tokenizer(given: Any) -> Any:
    tokenizer = getattr(given, "tokenizer", given)  # that of a processor
    if not hasattr(tokenizer, "all_special_ids"):
        raise TypeError(f"tokenizer= takes one of transformers, not a {type(given).__name__}")
    return tokenizer


def _scripts(
    data: Calibration, tokenizer: Any, count: int, length: int, generator: torch.Generator
) -> tuple[list[Script], set[int], set[int]]:
    """What is fixed in each text, the tokens that end a turn, and those never to be written."""
    model, config = data.model, huggingface.text_config(data.model)
    vocabulary, banned = config.vocab_size, huggingface.placeholder_tokens(model)
    if tokenizer is None:
        # No token is known to end a turn, so a chat model finds its own way into its format.
        bos = getattr(config, "bos_token_id", None)
        start, ends = [bos] if bos is not None and 0 <= bos < vocabulary else [], set[int]()
    else:
        start, special = start_tokens(tokenizer), special_tokens(tokenizer)
        chat = _chat_script(tokenizer, vocabulary, length)
        ends = huggingface.end_tokens(model) | ({tokenizer.eos_token_id} - {None})
        ends |= special.intersection(turn.closing[0] for turn in (chat.turns if chat else ()))
        banned |= (special - ends).union(range(len(tokenizer), vocabulary))
    ordinary = sorted(set(range(vocabulary)) - banned - ends)
    firsts = torch.randint(len(ordinary), (count,), generator=generator, device="cpu").tolist()
    plain = (Script([*start, ordinary[first]]) for first in firsts)
    kinds: list[Iterator[Script]]
    if tokenizer is None:
        kinds = [plain, plain, plain, itertools.repeat(Script(start)) if start else plain]
    else:
        kinds = _kinds(tokenizer, plain, chat, vocabulary, length, generator)
    pieces = _pieces(data, banned, count, length, generator)
    scripts = [next(kinds[at % len(kinds)]) for at in range(count - len(pieces))]
    scripts += [Script([*start, *piece]) for piece in pieces]
    return scripts, ends, banned


def _kinds(
    tokenizer: Any,
    plain: Iterator[Script],
    chat: Script | None,
    vocabulary: int,
    length: int,
    generator: torch.Generator,
) -> list[Iterator[Script]]:
    """The kinds of text that take turns. One that is listed twice has twice the share."""
    special = special_tokens(tokenizer)

    def opened(texts: Sequence[str], script: Script) -> Iterator[Script]:
        order = torch.randperm(len(texts), generator=generator, device="cpu").tolist()
        found = [known_tokens(tokenizer, texts[at], vocabulary)[: length // 4] for at in order]
        known = [tokens for tokens in found if tokens and special.isdisjoint(tokens)]
        scripts = [replace(script, opening=[*script.opening, *tokens]) for tokens in known]
        return itertools.cycle(scripts or [script]) if scripts or script.turns else plain

    bare = Script(start_tokens(tokenizer))
    code, languages, numbers, prose = (
        opened(texts, bare)
        for texts in (openings.CODE, openings.LANGUAGES, openings.NUMBERS, openings.PROSE)
    )
    asked, free = (
        (opened(openings.REQUESTS, chat), itertools.repeat(chat)) if chat else (plain,) * 2
    )
    return [plain, asked, code, languages, numbers, plain, free, code, languages, prose]


def _pieces(
    data: Calibration, banned: set[int], count: int, length: int, generator: torch.Generator
) -> list[list[int]]:
    """Pieces of the user's text to continue."""
    tokens, size = data.given_tokens, max(1, length // _PROMPT_SHARE)
    tokens = tokens[~torch.isin(tokens, tokens.new_tensor(sorted(banned)))]
    pieces = tokens[: len(tokens) // size * size].view(-1, size)
    order = torch.randperm(len(pieces), generator=generator, device="cpu")
    return pieces[order[: max(0, count - len(tokens) // length) // 2]].tolist()


def _chat_script(tokenizer: Any, vocabulary: int, length: int) -> Script | None:
    """The template's own tokens around the turns, as it writes them around marks."""
    if not tokenizer.chat_template:
        return None
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": f"{_MARK}{at}"} for at, role in enumerate(roles)]
    try:
        parts = re.split(rf"{_MARK}\d", chat_text(tokenizer, messages))
    except ValueError:
        return None  # it wants more than messages
    if len(parts) <= len(roles):
        return None  # it writes no chat of several turns
    # A space before a message belongs to that message's first token.
    opening, asked, answered = (tokens_of(tokenizer, part.rstrip(" ")) for part in parts[:3])
    if opening[:1] != [tokenizer.bos_token_id]:
        opening = start_tokens(tokenizer) + opening
    if len(opening) > length // 2:  # a long system prompt would leave the model nothing to write
        opening = opening[:1] + opening[len(opening) - length // 4 :]
    if not (opening and asked and answered) or max(*opening, *asked, *answered) >= vocabulary:
        return None
    return Script(opening, [Turn(max(1, length // 4), asked), Turn(length, answered)])
