"""Sampling many texts at once from a causal language model.

The model's own `generate` would draw on torch's global generator, could not put a template's tokens
between the turns, and needs all weights in memory.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.matmul import fastest_dtype
from sparsefn.base.memory import free_bytes
from sparsefn.base.progress import progress
from sparsefn.models import huggingface
from sparsefn.models.isolation import in_eval_mode, run_swapped
from sparsefn.models.outputs import drawn_tokens
from sparsefn.oneshot.calibration import Calibration
from sparsefn.torch_compat.modules import uncompiled

_FEWEST_ROWS, _MOST_ROWS = 8, 256  # that are written together
_CACHE_BYTES, _CACHE_SHARE = 2**28, 1 / 8  # the cache may take so much, or so much of the model
_COPY_SHARE = 1 / 2  # of the free memory, for a copy of the weights

Step = Callable[[dict[str, Any]], Any]
"""The model's output for some keyword arguments."""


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


def written(
    data: Calibration,
    scripts: Sequence[Script],
    draws: Tensor,
    *,
    ends: Sequence[int] = (),
    banned: Sequence[int] = (),
) -> Tensor:
    """A row of tokens for each script, on the CPU. The rows that other ranks write are zero.

    Args:
        draws: a uniform random number for each token, `[scripts, length]`.
        ends: the tokens that end a turn. A text with no turns never gets one.
        banned: the tokens that the model may not choose.
    """
    count, length = draws.shape
    dtype = fastest_dtype(next(data.model.parameters()).dtype, data.device)
    size = math.ceil(count / math.ceil(count / _rows_together(data.model, length, dtype.itemsize)))
    groups = data.share([slice(at, at + size) for at in range(0, count, size)])
    texts, step = torch.zeros_like(draws, dtype=torch.int64), _stepper(data, dtype)
    steps = (
        _write(data.model, step, scripts[rows], draws[rows], texts[rows], ends, banned)
        for rows in groups
    )
    with torch.autocast(data.device.type, enabled=False):
        for _ in progress(itertools.chain(*steps), "Writing text", len(groups) * length):
            pass
    return texts


def _stepper(data: Calibration, dtype: torch.dtype) -> Step:
    """Runs the bare module on a copy of the leaves if one fits, and else loads each as it is used."""
    model, parameters = data.model, dict(data.model.named_parameters())

    def load(name: str) -> Tensor:
        leaf = data.dense(name).to(data.device)
        return leaf.to(dtype) if name in parameters and leaf.is_floating_point() else leaf

    size = dtype.itemsize * sum(map(torch.numel, parameters.values()))
    if any(x.is_meta for x in parameters.values()) or size > _COPY_SHARE * free_bytes(data.device):
        runner = data.runner(load)
        return lambda kwargs: runner.run(((), kwargs))
    leaves = {name: load(name) for name in (*parameters, *dict(model.named_buffers()))}
    evaluated: Callable[..., Any] = in_eval_mode(model)

    def step(kwargs: dict[str, Any]) -> Any:
        ids = kwargs["input_ids"].to(data.device)
        forward = functools.partial(uncompiled(model), **{**kwargs, "input_ids": ids})
        return evaluated(lambda: run_swapped(model, leaves, forward)[0])

    return step


def _write(
    model: nn.Module,
    step: Step,
    scripts: Sequence[Script],
    draws: Tensor,
    texts: Tensor,
    ends: Sequence[int],
    banned: Sequence[int],
) -> Iterator[None]:
    """Fills `texts`, and yields after each column."""
    model = huggingface.unwrapped(uncompiled(model))
    options = huggingface.decoding_options(model)
    writers = [_Writer(script, ends) for script in scripts]
    endless = torch.tensor([not script.turns for script in scripts], device="cpu")[:, None]
    cache: dict[str, Any] = {}
    for at, column in enumerate(draws.T):
        sampled = [0] * len(texts)
        if not all(writer.fixed for writer in writers) or cache:
            ids = texts[:, at - 1 if cache else 0 : at].contiguous()
            out = step({"input_ids": ids, **options, **cache})
            is_first, cache = not cache, huggingface.cache_argument(model, out)
            for one in cache.values() if is_first else ():
                huggingface.preallocate(one, texts.shape[1])
            sampled = _sampled(out.logits[:, -1].float(), column, endless, ends, banned)
        texts[:, at] = texts.new_tensor(list(map(_Writer.next, writers, sampled)))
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
    return drawn_tokens(below, draws.to(below.device)).tolist()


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


def _rows_together(model: nn.Module, length: int, itemsize: int) -> int:
    """As many as their KV cache and their logits leave room for. Each step reads every weight."""
    config = huggingface.text_config(model)

    def size(key: str, default: int) -> int:
        return value if isinstance(value := getattr(config, key, None), int) and value else default

    heads = size("num_attention_heads", 1)
    width = size("num_key_value_heads", heads) * size("head_dim", size("hidden_size", 0) // heads)
    values = 2 * size("num_hidden_layers", 1) * width * length
    row = values * itemsize + 12 * size("vocab_size", 1)
    room = max(_CACHE_BYTES, _CACHE_SHARE * sum(leaf.nbytes for leaf in model.parameters()))
    return min(_MOST_ROWS, max(_FEWEST_ROWS, int(room // row)))
