"""A model's folder as an ordinary model of transformers, to train further."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike
from sparsefn.base.progress import progress
from sparsefn.storage.compressed_tensors import described_model, read_folder


def load_model(folder: PathLike) -> Any:
    """Builds the transformers model of a folder, with its compressed weights decoded to floats.

    It has none of the layers of compressed-tensors, so it trains, takes PEFT's adapters and is exported
    as any other model. `sf.load` gives the codes and scales of the same weights, for
    `sf.keep_compression`. Activations are not rounded.

    Args:
        folder: a model's folder, in float or in the compressed-tensors format.

    Returns:
        The model, on the CPU and in eval mode.

    >>> import tempfile, transformers
    >>> config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    ...     type(sf.load_model(folder)).__name__
    'GPT2LMHeadModel'
    """
    model = described_model(Path(folder))
    leaves, own, weights = read_folder(Path(folder), model), model.state_dict(), {}
    for name in progress(leaves, "Reading"):
        leaf = leaves[name]
        weights[name] = (leaf if isinstance(leaf, Tensor) else leaf.dense()).to(own[name].dtype)
    names = {leaf: name for name, leaf in model.named_parameters()}
    firsts = {name: names[leaf] for name, leaf in model.named_parameters(remove_duplicate=False)}
    model.load_state_dict(weights, strict=False, assign=True)
    for name, first in firsts.items():  # assigning has undone the ties
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, model.get_parameter(first))
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and Path(folder, "generation_config.json").is_file():
        hf = import_optional("transformers", "transformers")
        model.generation_config = hf.GenerationConfig.from_pretrained(folder)
    return model
