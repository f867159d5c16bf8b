"""Calibration text that a language model writes itself, as plain text or as chats."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.progress import progress
from sparsefn.models import huggingface
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner
from sparsefn.oneshot.calibration import Calibration

_PROMPT, _LENGTH = 16, 96  # short texts keep the cache small, and cover more subjects
_ROWS_IN_A_CALL = 8
_FEWEST_ROWS, _MOST_ROWS = 8, 256  # that are written together
_CACHE_BYTES, _CACHE_SHARE = 2**28, 1 / 8  # the cache may take so much, or so much of the model


class Turn(NamedTuple):
    """One speaker's part of a chat: the most tokens in it, and the template's tokens after it."""

    most: int
    closing: Sequence[int]


@dataclass(frozen=True)
class Script:
    """What is fixed in one text. The model writes the rest.

    Attributes:
        opening: the tokens that it begins with.
        turns: they follow one another in a cycle. With none, the text has no end.
    """

    opening: Sequence[int]
    turns: Sequence[Turn] = ()


def generated(data: Calibration, multiple: int, seed: int) -> list[Call]:
    """Continuations of pieces of the batches, with `multiple` times their tokens in all.

    There are none unless the model is a causal language model of transformers.
    """
    model = data.model
    firsts = [args[0] if args else kwargs.get("input_ids") for args, kwargs in data.calls]
    texts = [text for text in firsts if isinstance(text, Tensor)]
    if not huggingface.is_causal_language_model(model) or len(texts) < len(firsts):
        return []
    tokens = torch.cat([text.flatten() for text in texts])
    length = min(_LENGTH, max(text.shape[-1] for text in texts))
    prompt, generator = max(1, length * _PROMPT // _LENGTH), torch.Generator().manual_seed(seed)
    count = -(-multiple * len(tokens) // length)
    starts = torch.randint(len(tokens) - prompt + 1, (count,), generator=generator)

    @functools.cache
    def load(name: str) -> Tensor:
        leaf = data.dense(name).to(data.device)
        halved = leaf.dtype == torch.float32 and name in parameters and has_bfloat16(data.device)
        return leaf.bfloat16() if halved else leaf

    parameters = dict(model.named_parameters())
    scripts = [Script(opening) for opening in tokens.unfold(0, prompt, 1)[starts].tolist()]
    text = written(data.runner(load), scripts, length, generator, ends=end_tokens(model))
    return [((), {"input_ids": rows}) for rows in text.split(_ROWS_IN_A_CALL)]


def written(
    runner: Runner,
    scripts: Sequence[Script],
    length: int,
    generator: torch.Generator,
    *,
    ends: Sequence[int] = (),
    banned: Sequence[int] = (),
) -> Tensor:
    """A text of `length` tokens for each script, by plain sampling, as rows on the CPU.

    Many are written at once, with a KV cache. The model's own `generate` would draw on torch's global
    generator, and could not put a template's tokens between the turns.

    Args:
        ends: the tokens that end a turn. A text with no turns never gets one.
        banned: the tokens that the model may not choose.
    """
    draws = torch.rand(len(scripts), length, generator=generator)
    size = math.ceil(len(scripts) / math.ceil(len(scripts) / _rows_together(runner.model, length)))
    texts: list[list[int]] = [[] for _ in scripts]
    groups = [slice(at, at + size) for at in range(0, len(scripts), size)]
    steps = (
        _write(runner, scripts[rows], draws[rows], texts[rows], ends, banned) for rows in groups
    )
    for _ in progress(itertools.chain.from_iterable(steps), "Writing text", len(groups) * length):
        pass
    return torch.tensor(texts)


def end_tokens(model: nn.Module) -> list[int]:
    """The tokens with which the model's config says that a text ends."""
    found = getattr(_text_config(model), "eos_token_id", None)
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def _write(
    runner: Runner,
    scripts: Sequence[Script],
    draws: Tensor,
    texts: list[list[int]],
    ends: Sequence[int],
    banned: Sequence[int],
) -> Iterator[None]:
    """Appends a token to each of `texts` for each column of `draws`, and yields after each column."""
    options = huggingface.decoding_options(runner.model)
    writers = [_Writer(script, ends) for script in scripts]
    endless = torch.tensor([not script.turns for script in scripts])[:, None]
    cache: dict[str, Any] = {}
    for column in draws.T:
        sampled = [0] * len(texts)
        if not all(writer.fixed for writer in writers) or cache:
            ids = torch.tensor([text[-1:] for text in texts] if cache else texts)
            out = runner.run(((), {"input_ids": ids, **options, **cache}))
            cache = huggingface.cache_argument(runner.model, out)
            sampled = _sampled(out.logits[:, -1].float(), column, endless, ends, banned)
        for text, writer, token in zip(texts, writers, sampled, strict=True):
            text.append(writer.next(token))
        yield


def _sampled(
    logits: Tensor, draws: Tensor, endless: Tensor, ends: Sequence[int], banned: Sequence[int]
) -> list[int]:
    """The token of each row at which its cumulative probability passes its draw."""
    ends, banned = ([t for t in tokens if 0 <= t < logits.shape[1]] for tokens in (ends, banned))
    logits[:, banned] = -torch.inf
    logits[:, ends] = logits[:, ends].masked_fill(endless.to(logits.device), -torch.inf)
    below = logits.softmax(1).cumsum_(1)
    if not below[:, -1].isfinite().all():
        raise ValueError(
            "the model's logits are NaN or infinite, so it cannot write text. Check its weights; if "
            "it overflows in float16, save it in bfloat16 or float32."
        )
    chosen = torch.searchsorted(below, draws.to(below.device)[:, None] * below[:, -1:], right=True)
    return chosen.clamp(max=below.shape[1] - 1).flatten().tolist()


class _Writer:
    """Follows one script. `fixed` has the tokens that come next whatever the model would say."""

    def __init__(self, script: Script, ends: Sequence[int]) -> None:
        self.fixed, self.ends = collections.deque(script.opening), ends
        self.turns = itertools.cycle(script.turns)
        self.turn, self.said = next(self.turns, None), 0

    def next(self, sampled: int) -> int:
        if not self.fixed and self.turn and (sampled in self.ends or self.said >= self.turn.most):
            self.fixed.extend(self.turn.closing)
            self.turn, self.said = next(self.turns), 0
        if self.fixed:
            return self.fixed.popleft()
        self.said += 1
        return sampled


def _rows_together(model: nn.Module, length: int) -> int:
    """As many as their KV cache and their logits leave room for. Each step reads every weight."""
    config = _text_config(model)

    def size(key: str, default: int) -> int:
        return value if isinstance(value := getattr(config, key, None), int) and value else default

    heads = size("num_attention_heads", 1)
    width = size("num_key_value_heads", heads) * size("head_dim", size("hidden_size", 0) // heads)
    values = 2 * size("num_hidden_layers", 1) * width * length
    row = values * next(model.parameters()).itemsize + 12 * size("vocab_size", 1)
    room = max(_CACHE_BYTES, _CACHE_SHARE * sum(leaf.nbytes for leaf in model.parameters()))
    return min(_MOST_ROWS, max(_FEWEST_ROWS, int(room // row)))


def _text_config(model: Any) -> Any:
    return model.config.get_text_config()
