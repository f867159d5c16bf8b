"""More calibration text, written by the language model itself."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.progress import progress
from sparsefn.models import huggingface
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner
from sparsefn.oneshot.calibration import Calibration

_PROMPT, _LENGTH = 16, 96  # short texts keep the cache small, and cover more subjects
_WRITTEN_TOGETHER, _ROWS_IN_A_CALL = 256, 8


def generated(data: Calibration, multiple: int, seed: int) -> list[Call]:
    """Continuations of pieces of the batches, with `multiple` times their tokens in all.

    There are none unless the model is a causal language model of transformers.
    """
    model = data.model
    firsts = [args[0] if args else kwargs.get("input_ids") for args, kwargs in data.calls]
    texts = [text for text in firsts if isinstance(text, Tensor)]
    if not huggingface.is_causal_language_model(model) or len(texts) < len(firsts):
        return []
    tokens = torch.cat([text.flatten() for text in texts]).to(data.device)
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
    groups = progress(tokens.unfold(0, prompt, 1)[starts].split(_WRITTEN_TOGETHER), "Writing text")
    runner = data.runner(load)
    written = [_continued(runner, prompts, length, generator) for prompts in groups]
    return [((), {"input_ids": rows}) for rows in torch.cat(written).split(_ROWS_IN_A_CALL)]


def _continued(runner: Runner, prompts: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Plain sampling. The model's own `generate` would draw on torch's global generator."""
    options = huggingface.decoding_options(runner.model)
    text, end = prompts, huggingface.config_value(runner.model, "eos_token_id")
    cache: dict[str, Any] = {}
    while text.shape[1] < length:
        out = runner.run(((), {"input_ids": text[:, -1:] if cache else text, **options, **cache}))
        logits, cache = out.logits[:, -1], huggingface.cache_argument(runner.model, out)
        logits[:, [] if end is None else end] = -torch.inf
        below = logits.softmax(1, torch.float32).cumsum_(1)
        draws = torch.rand(len(below), 1, generator=generator).to(below.device) * below[:, -1:]
        text = torch.cat([text, torch.searchsorted(below, draws).clamp(max=below.shape[1] - 1)], 1)
    return text
