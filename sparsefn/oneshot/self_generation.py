"""More calibration text, written by the language model itself."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.progress import progress
from sparsefn.models.batches import Call
from sparsefn.models.graph import eval_mode
from sparsefn.models.lockstep import Load
from sparsefn.oneshot.calibration import Calibration

_PROMPT, _LENGTH = 16, 96  # short texts keep the cache small, and cover more subjects
_WRITTEN_TOGETHER, _ROWS_IN_A_CALL = 256, 8
_OPTIONS, _CACHES = {"use_cache": True, "logits_to_keep": 1}, ("cache", "past_key_values")


def generated(data: Calibration, multiple: int, seed: int) -> list[Call]:
    """Continuations of pieces of the batches, with `multiple` times their tokens in all.

    There are none unless the model is a causal language model of transformers.
    """
    model: Any = data.model
    texts = [args[0] if args else kwargs.get("input_ids") for args, kwargs in data.calls]
    if (
        not getattr(model, "can_generate", bool)()
        or model.config.is_encoder_decoder
        or not all(isinstance(text, Tensor) for text in texts)
    ):
        return []
    tokens = torch.cat([text.flatten() for text in texts if text is not None]).to(data.device)
    length = min(_LENGTH, max(text.shape[-1] for text in texts if text is not None))
    prompt, generator = max(1, length * _PROMPT // _LENGTH), torch.Generator().manual_seed(seed)
    starts = torch.randint(
        len(tokens) - prompt + 1, (-(-multiple * len(tokens) // length),), generator=generator
    )

    @functools.cache
    def load(name: str) -> Tensor:
        leaf = data.dense(name).to(data.device)
        halved = leaf.dtype == torch.float32 and name in parameters and has_bfloat16(data.device)
        return leaf.bfloat16() if halved else leaf

    parameters = dict(model.named_parameters())
    groups = tokens.unfold(0, prompt, 1)[starts].split(_WRITTEN_TOGETHER)
    with eval_mode(model):
        written = [
            _continued(data, load, group, length, generator)
            for group in progress(groups, "Writing text")
        ]
    return [((), {"input_ids": rows}) for rows in torch.cat(written).split(_ROWS_IN_A_CALL)]


def _continued(
    data: Calibration, load: Load, prompts: Tensor, length: int, generator: torch.Generator
) -> Tensor:
    """Plain sampling. The model's own `generate` would draw on torch's global generator."""
    takes = inspect.signature(data.model.forward).parameters
    wanted = {key: value for key, value in _OPTIONS.items() if key in takes}
    text, end = prompts, getattr(data.model.config, "eos_token_id", None)
    cache: dict[str, Any] = {}  # under whatever name this model takes it
    while text.shape[1] < length:
        out = data.run(
            ((), {"input_ids": text[:, -1:] if cache else text, **wanted, **cache}), load, {}
        )
        logits, cache = (
            out.logits[:, -1],
            dict([(key, out[key]) for key in _CACHES if key in out and key in takes][:1]),
        )
        logits[:, [] if end is None else end] = -torch.inf
        below = logits.softmax(1, torch.float32).cumsum_(1)
        draws = torch.rand(len(below), 1, generator=generator).to(below.device) * below[:, -1:]
        text = torch.cat([text, torch.searchsorted(below, draws).clamp(max=below.shape[1] - 1)], 1)
    return text
