"""Writing a GGUF file, a tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from sparsefn.base import outputs
from sparsefn.base.outputs import PathLike
from sparsefn.base.progress import progress
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.export.gguf.check import check_by_running, check_tensors
from sparsefn.export.gguf.header import OUR_FILE
from sparsefn.export.gguf.plan import plan_file
from sparsefn.export.gguf.tensors import tensor_data, type_table
from sparsefn.export.huggingface.check import has_room_to_run
from sparsefn.export.huggingface.plan import Leaf, require_exportable
from sparsefn.export.layer_table import require_support
from sparsefn.models import state as model_state
from sparsefn.storage.gguf.floats import FLOATS


def gguf(
    model: nn.Module,
    small: Tree,
    path: PathLike,
    *,
    tokenizer: Any = None,
    template: PathLike | None = None,
    floats: Literal["F32", "F16", "BF16"] | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: Literal["run", "tensors"] | None = None,
    overwrite: bool = False,
) -> Table:
    """Writes a GGUF file, which llama.cpp and Ollama run. It holds the very codes of `small`.

    It knows Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Gemma 2 and 3, Phi-3, GPT-2 and GPT-NeoX,
    and takes the text part of a multimodal model. Before the file takes its name, the `gguf` package
    decodes it, and the model's output on those weights is compared with that of `sf.apply`. Under
    `torch.distributed` only rank 0 writes.

    Args:
        model: a language model of transformers, which gives the architecture and the config.
        small: its weights, from `sf.finalize`, `sf.load` or `sf.params`. Quantized ones are in a format
            of `sf.formats.gguf`, or are integers in groups of a multiple of 32.
        path: the file to write.
        tokenizer: the model's tokenizer or processor, with its chat template. Only with a template
            may it be left out.
        template: for any other architecture, an existing GGUF of this model, in any type. Its tensors
            are replaced, and the rest is kept. `model` must have the weights that it was made from.
        floats: the type of the matrices that are not quantized. By default they keep their own.
        metadata: keys to add or replace, such as "general.license".
        check: "run" runs the decoded weights. "tensors" only compares each with its leaf, and is the
            default where a second copy of the model would not fit in memory.
        overwrite: replace a file that sparsefn did not write, or the template.

    Returns:
        A row for each compressed weight, with its type as `kernel`, its `tensor` in the file, its
        `bytes` and any `note`. The summary has the file's `architecture`, `bytes` and
        `bits_per_weight`, how it was `checked`, and a `note` if llama.cpp will differ in some way.

    Raises:
        ValueError: if llama.cpp cannot run the model, its tokenizer or a layer (`sf.export.support`
            lists those), if the template is of another model, if the file fails its check, or if it
            would replace something of the user's.
        OSError: if the file cannot be written.

    >>> import tempfile, tokenizers, transformers
    >>> letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    >>> tokenizer = transformers.GPT2Tokenizer({x: at for at, x in enumerate(letters)}, [])
    >>> config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=1, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config)
    >>> tx = sf.quantize(sf.weights(model), sf.formats.gguf("Q4_0"))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table = sf.export.gguf(model, small, f"{folder}/m.gguf", tokenizer=tokenizer)
    >>> table["transformer.h.0.mlp.c_fc.weight"]["tensor"]
    'blk.0.ffn_up.weight'
    """
    require_exportable(model, "a GGUF file")
    model, small = model_state.without_parametrizations(model, small)
    return write_gguf(
        model,
        model_state.by_own_name(model, small),
        path,
        tokenizer=tokenizer,
        template=template,
        floats=floats,
        metadata=metadata,
        check=check,
        overwrite=overwrite,
    )


def write_gguf(
    model: Any,
    leaves: Mapping[str, Leaf],
    path: PathLike,
    *,
    tokenizer: Any = None,
    template: PathLike | None = None,
    floats: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: str | None = None,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    originals: Mapping[str, Leaf] | None = None,
    file_type: str | None = None,
) -> Table:
    """`gguf` for leaves by the model's own names. One is read at a time, unless the check runs them.

    Args:
        inputs: files that must not be replaced, beside the template.
        originals: the weights that the template was made from, if `model` has none.
        file_type: what llama.cpp calls the file, such as "Q4_K_M". By default its usual type says.
    """
    if check not in (None, "run", "tensors"):
        raise ValueError(f"check must be 'run', 'tensors' or None, not {check!r}")
    if floats not in (None, *FLOATS):
        raise ValueError(f"floats must be 'F32', 'F16', 'BF16' or None, not {floats!r}")
    inputs = [*inputs, *([] if template is None else [template])]
    check_destination(path, overwrite=overwrite, inputs=inputs)
    plan = plan_file(model, tokenizer, template, originals, metadata)
    table = type_table(plan, model, leaves, floats)
    require_support("a GGUF file", table)
    if dist.is_initialized() and dist.get_rank() != 0:
        return table
    types = {n: plan.float_type(n, floats) for n in plan.tensors_of} | table.column("kernel")
    runs = check == "run" or (check is None and has_room_to_run(model))
    with outputs.replacing_file(path, OUR_FILE, overwrite=overwrite, inputs=inputs) as draft:
        with plan.writer(draft, types, file_type) as writer:
            for factors in plan.derived.values():
                writer.write_tensor_data(factors.numpy())
            for one in progress(plan.placements, "Writing"):
                for data in tensor_data(plan, one, leaves[one.leaf], types[one.leaf]):
                    writer.write_tensor_data(data.numpy())
        if runs:
            narrowed = [name for name in plan.matrices if floats and types[name] == floats]
            check_by_running(plan, draft, model, leaves, narrowed)
        else:
            check_tensors(plan, draft, leaves)
        size = draft.stat().st_size
    weights = sum(math.prod(plan.shapes[n]) for one in plan.placements for n in one.tensors)
    summary = {
        "architecture": plan.metadata["general.architecture"].value,
        "bytes": size,
        "bits_per_weight": 8 * sum(map(plan.leaf_bytes, types, types.values())) / weights,
        "checked": "decoded and run" if runs else "tensor by tensor",
    }
    return Table(
        table, table.title, summary | ({"note": "; ".join(plan.notes)} if plan.notes else {})
    )


def check_destination(path: PathLike, *, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Raises what writing at `path` would, so that callers can ask before their long work."""
    outputs.check_file(path, OUR_FILE, overwrite=overwrite, inputs=inputs)
