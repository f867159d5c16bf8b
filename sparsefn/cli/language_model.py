"""Opening a language model by its Hugging Face name or its folder, with or without its weights."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Tree
from sparsefn.base.validation import format_names
from sparsefn.models.checkpoint_names import converted
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.pretrained import blank_model, missing_tensors, model_class
from sparsefn.models.runner import Load, leaf_loader
from sparsefn.models.state import persistent_tensors
from sparsefn.models.tokenizer import can_encode
from sparsefn.oneshot.from_checkpoint import checkpoint_loader
from sparsefn.storage.compressed_tensors import LazyLeaves
from sparsefn.storage.shards import Checkpoint

# A repository may hold the same weights again in other formats, and in folders of their own.
_NEEDED_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors"]
_OTHER_FOLDERS = ["original/*", "onnx/*", "metal/*", "coreml/*", "runs/*", "checkpoint-*/*"]


@dataclass(frozen=True)
class Source:
    """A float language model whose weights are still in their files.

    Attributes:
        name: as the user gave it.
        empty: the model with no weights.
        read: gives each of its leaves from the files.
        loaded: the model with its weights, if it was made in memory from the one in the files.
    """

    name: str
    folder: Path
    tokenizer: Any
    empty: Any
    read: Load
    loaded: Any = None

    @property
    def size(self) -> int:
        """The bytes of its parameters."""
        return sum(leaf.nbytes for leaf in self.empty.parameters())

    @property
    def leaves(self) -> LazyLeaves:
        """The tensors that a checkpoint of it holds, each read when it is asked for."""
        stored = set(persistent_tensors(self.empty).values())
        own = (*self.empty.named_parameters(), *self.empty.named_buffers())
        return LazyLeaves({n: functools.partial(self.read, n) for n, x in own if x in stored})

    def load(self, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        """The model with its weights, as transformers loads it."""
        if self.loaded is not None:
            return self.loaded
        return load_model(self.folder, self.empty.config, dtype).to(device)

    def holding(self, model: Any) -> Source:
        """The same source for a smaller model that was made from this one."""
        empty = blank_model(model.config, type(model))
        empty.generation_config = self.empty.generation_config
        return replace(self, empty=empty, read=leaf_loader(model, {}), loaded=model)


def open_model(name: str) -> Source:
    """Finds the model's files and checks them against its config. It reads no weight."""
    folder = model_folder(name)
    config, checkpoint = float_config(name, folder), Checkpoint(folder)
    if config.dtype is None:  # as `from_pretrained` does, it takes that of the files
        config.dtype = _stored_dtype(checkpoint)
    empty = blank_model(config).eval()
    if not is_causal_language_model(empty):
        raise ValueError(
            f"{name} is a {type(empty).__name__}, and no causal language model. Use sf.oneshot."
        )
    if (folder / "generation_config.json").is_file():
        empty.generation_config = _transformers().GenerationConfig.from_pretrained(folder)
    _untie_if_stored_apart(empty, checkpoint)
    read, _ = checkpoint_loader(empty, checkpoint)
    return Source(name, folder, load_tokenizer(name, folder), empty, read)


def model_folder(name: str) -> Path:
    """The folder `name`, or the one that the model of that name is downloaded to."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise ValueError(f"{name} has no config.json. Name the folder of a Hugging Face model.")
        return Path(name)
    if Path(name).exists() or name.startswith((".", "/")):
        raise ValueError(f"{name} is no folder. Name the model's folder, or its Hugging Face name.")
    _transformers()
    hub = import_optional("huggingface_hub", "transformers")
    options = {"allow_patterns": _NEEDED_FILES, "ignore_patterns": _OTHER_FOLDERS}
    try:
        return Path(hub.snapshot_download(name, **options))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name} is no folder, and could not be downloaded from Hugging Face: {error}"
        ) from error


def load_config(folder: Path) -> Any:
    return _transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)


def float_config(name: str, folder: Path) -> Any:
    config = load_config(folder)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized already. Start from the float model.")
    return config


def load_tokenizer(name: str, folder: Path) -> Any:
    """With the chat template of the model's processor, if it has none of its own."""
    hf, missing = _transformers(), f"{name} has no tokenizer. Save one there with save_pretrained."
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not can_encode(tokenizer) and (folder / "tokenizer.json").is_file():
            # For some models transformers builds the family's own kind, whatever the file holds.
            tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
    except (ValueError, OSError, TypeError) as error:
        raise ValueError(f"{missing} ({error})") from error
    if not can_encode(tokenizer):  # some load with no files, and are empty
        raise ValueError(missing)
    if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():
        tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    return tokenizer


def load_model(folder: Path, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model in a folder, float or quantized, in eval mode."""
    options = {"dtype": dtype or "auto", "use_safetensors": True, "output_loading_info": True}
    try:
        model, found = model_class(config).from_pretrained(folder, **options)
    except SafetensorError as error:
        raise ValueError(
            f"the weights in {folder} are damaged ({error}). Copy them again."
        ) from None
    if found["missing_keys"] and (missing := missing_tensors(blank_model(config), found)):
        raise ValueError(f"the weights in {folder} lack {format_names(missing)}. Copy them again.")
    return model.eval()


def load_decoded(folder: Path, config: Any, device: torch.device) -> Any:
    """A compressed model that has run once, which unpacks its weights."""
    with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():  # where it draws its own bars
        model = load_model(folder, config).to(device)
        model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=device))
    return model


def exported_weights(model: Any, folder: Path) -> Tree:
    """The weights of a folder that transformers loads, in floats."""
    loaded = load_decoded(folder, load_config(folder), torch.device("cpu"))
    shapes = {name: leaf.shape for name, leaf in loaded.named_parameters(remove_duplicate=False)}
    if other := [name for name, x in model.named_parameters() if shapes.get(name) != x.shape]:
        raise ValueError(
            f"{folder} lacks {format_names(other)} or has them in other shapes, so it cannot be "
            "compared layer by layer. If parts were removed from it, use sparsefn evaluate."
        )
    return {
        name: loaded.get_parameter(name).detach().to(leaf.dtype)
        for name, leaf in model.named_parameters()
    }


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    matrices = [key for key, shape in checkpoint.shapes.items() if len(shape) > 1]
    matrices.sort(key=lambda key: math.prod(checkpoint.shapes[key]))
    found = (checkpoint[key].dtype for key in matrices)
    return next((dtype for dtype in found if dtype.is_floating_point), torch.float32)


def _untie_if_stored_apart(model: Any, checkpoint: Checkpoint) -> None:
    """transformers ties no head whose values in the files differ from the embedding's."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not table.weight:
        return
    names = [n for n, leaf in model.named_parameters(remove_duplicate=False) if leaf is head.weight]
    stored = converted(model, checkpoint.shapes, checkpoint.__getitem__)
    both = [stored[name] for name in names if name in stored]
    if len(both) == 2 and not torch.equal(both[0].read(), both[1].read()):
        head.weight = torch.nn.Parameter(head.weight.detach())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _transformers() -> Any:
    hf = import_optional("transformers", "transformers")
    if not sys.stderr.isatty():
        hf.logging.disable_progress_bar()
    return hf
