"""The scales that only place a range: those of NVFP4 inputs and of an FP8 KV cache.

Both are floating formats, which round alike under any scale that leaves room for the values. So
`sf.apply` needs no such scale, and a few tokens are enough to choose one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsefn import formats
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.export.huggingface.config import published_layer
from sparsefn.export.huggingface.plan import FolderPlan
from sparsefn.export.huggingface.tensors import NVFP4, input_of
from sparsefn.models import huggingface, language_model
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner

_HEADROOM = 2.0  # for larger values than were seen
_FP8_LARGEST = formats.fp8().limits[1]


def needs_ranges(plan: FolderPlan) -> bool:
    return bool(_nvfp4_inputs(plan) or "kv_cache_scheme" in plan.quantization_config)


def range_tensors(plan: FolderPlan, runner: Runner, calls: Sequence[Call]) -> Leaves:
    """Runs the compressed model, and returns the scales by their names in the files."""
    if not calls:
        raise ValueError(
            f"the ranges of {type(plan.model).__name__}'s activations need data. Pass batches=."
        )
    has_cache = "kv_cache_scheme" in plan.quantization_config
    attention = language_model.cached_attention(plan.model) if has_cache else {}
    largest: dict[Any, float] = {}

    def note(key: Any, values: Tensor) -> Tensor:
        size = float(values.detach().nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0
        largest[key] = max(largest.get(key, 0.0), size)
        return values

    inputs = _nvfp4_inputs(plan)
    runner = runner.watching({name: functools.partial(note, name) for name in inputs}, first=True)
    options = huggingface.decoding_options(runner.model) if attention else {}
    for args, kwargs in progress(calls, "Measuring ranges"):
        with torch.no_grad():
            out = runner.run((args, {**kwargs, **options}))
        for cache in huggingface.cache_argument(runner.model, out).values() if attention else ():
            for at, layer in enumerate(getattr(cache, "layers", ())):
                for key in ("keys", "values"):
                    if isinstance(values := getattr(layer, key, None), Tensor):
                        note((at, key[0]), values)

    if unseen := [name for name in inputs if name not in largest]:
        raise ValueError(
            f"the input of {unseen[0]!r} was never seen, so it has no range. Pass batches= that reach "
            "it, or leave it in float."
        )
    found: Leaves = {}
    for name in inputs:
        scale = 1 / NVFP4.tensor_scale(torch.tensor([_HEADROOM * largest[name]]))  # type: ignore[attr-defined]
        found |= {f"{layer}.input_global_scale": scale.clone() for layer in plan.layers_of(name)}
    for path, layer in attention.items():
        for key in "kv":  # a layer that caches nothing of its own takes 1, as servers do by default
            size = largest.get((getattr(layer, "layer_idx", None), key))
            scale = torch.tensor([_HEADROOM * size / _FP8_LARGEST if size else 1.0])
            found[f"{published_layer(plan.names, path)}.{key}_scale"] = scale
    return found


def _nvfp4_inputs(plan: FolderPlan) -> list[str]:
    return [name for name, one in plan.stored.items() if input_of(one.leaf).format == NVFP4]
