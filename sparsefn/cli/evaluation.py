"""`sparsefn evaluate`: a compressed folder or file against the dense model, in memory or streamed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.progress import logging_every_stage, spinner
from sparsefn.base.table import Table
from sparsefn.base.validation import describe_mismatch
from sparsefn.cli import language_model, machine, other_texts, quality, windows
from sparsefn.cli.language_model import Source
from sparsefn.cli.quality import Predictor, Tally
from sparsefn.cli.records import Document
from sparsefn.export.gguf.hyperparameters import with_sizes_of
from sparsefn.formats.compressed import Compressed
from sparsefn.models.huggingface import usable_length
from sparsefn.models.isolation import own_tensors
from sparsefn.models.language_model import tower_names
from sparsefn.models.pretrained import blank_model
from sparsefn.models.runner import Load, Runner
from sparsefn.models.sites import activation_hooks
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.from_checkpoint import checkpoint_loader
from sparsefn.oneshot.self_generation import own_text
from sparsefn.storage.compressed_tensors import LazyLeaves, read_folder
from sparsefn.storage.files import load
from sparsefn.storage.gguf.architectures import HEAD
from sparsefn.storage.gguf.container import is_gguf, read_header
from sparsefn.storage.gguf.reading import read_gguf
from sparsefn.storage.shards import INDEX, Checkpoint

Compare = Callable[[Sequence[Tensor], str], Tally]
"""Takes windows of tokens, and a title for its progress."""

OWN_TEXT = "the model's own text"
_COPIES = 3  # of the model's size: the dense one, and the other both packed and decoded
_OWN_SHARE = 4  # writing a window takes several times as long as testing on it
_SEED = 1  # `compress` calibrates on the text of another


def evaluate(
    source: Source,
    small: str,
    texts: Mapping[str, Sequence[Document]],
    samples: int,
    length: int,
    device: torch.device,
    stream: bool | None,
) -> Table:
    """A row of figures for each text. With none, the dense model writes one, and others stand by it."""
    length = usable_length(source.empty, length)
    tests = {}
    for name, documents in texts.items():
        tests[name] = windows.spread(
            windows.windows_of(source.tokenizer, documents, length, samples), samples
        )
        if not tests[name]:
            raise ValueError(f"{name} has fewer than two tokens. Pass more text.")
    if stream is None:
        stream = not machine.fits(_COPIES * source.size, device)
    if is_gguf(small) or (Path(small).suffix.lower() == ".gguf" and not Path(small).is_dir()):
        model = source.empty if stream else source.load(device)
        compare = gguf_comparison(source, model, Path(small), device)
    elif Path(small).is_file() or Path(small, INDEX).is_file():
        model, compare = _tree_comparison(source, Path(small), device, stream)
    else:
        folder = language_model.model_folder(small)
        model = source.empty if stream else source.load(device)
        compare = folder_comparison(source, model, folder, device)
    with logging_every_stage():
        if not tests:
            data, tokens = (
                dense_calibration(source, model, device),
                own_test_windows(samples) * length,
            )
            tests[OWN_TEXT] = own_text(data, tokens, _SEED, source.tokenizer, length)
        rows = {name: compare(found, f"Testing on {name}").row() for name, found in tests.items()}
        others = {} if texts else other_texts.figures_on(compare, source, length, samples)
    return Table(rows, f"{small} against {source.name}", others)


def own_test_windows(samples: int) -> int:
    """The number of windows that the model writes to be tested on."""
    return -(-samples // _OWN_SHARE)


def dense_runner(source: Source, model: Any, device: torch.device) -> Runner:
    """`model` on its own weights, or if it has none, on those in the source's files."""
    if model is source.empty:
        return _streaming_runner(model, source.read, {}, device)
    return Runner.of(model, None, device)


def dense_calibration(source: Source, model: Any, device: torch.device) -> Calibration:
    """The model of `dense_runner`, with no calls yet."""
    return Calibration(model, [], dense_runner(source, model, device).load, device)


def folder_comparison(source: Source, model: Any, folder: Path, device: torch.device) -> Compare:
    """Loads `folder` as transformers does. If `model` has no weights, both are streamed."""
    config = language_model.load_config(folder)
    if model is not source.empty:
        with spinner(f"Loading {folder}"):
            small = language_model.load_decoded(folder, config, device)
        return functools.partial(quality.compare_loaded, Predictor.of(model), Predictor.of(small))
    empty = blank_model(config).eval()
    if quantization := getattr(config, "quantization_config", None):
        groups = (quantization.get("config_groups") or {}).values()
        weights_only = not any(group.get("input_activations") for group in groups)
        runner = runner_on(empty, read_folder(folder, empty), device, weights_only=weights_only)
    else:
        runner = _streaming_runner(
            empty, checkpoint_loader(empty, Checkpoint(folder))[0], {}, device
        )
    return functools.partial(quality.compare_streamed, dense_runner(source, model, device), runner)


def gguf_comparison(source: Source, model: Any, file: Path, device: torch.device) -> Compare:
    """Runs both in float32, as llama.cpp does: bfloat16 alone would do more harm than Q8_0."""
    configs = source.empty.config, with_sizes_of(read_header(file), source.empty.config)
    dense, small = (blank_model(config).float() for config in configs)
    reference = runner_on(dense, {}, device, dense_runner(source, model, device).load)
    like = LazyLeaves({name: functools.partial(reference.load, name) for name in source.leaves})
    leaves, towers = read_gguf(file, like), tower_names(small)
    if HEAD in leaves:  # llama.cpp's file of a tied model may hold the head again, in another type
        small.get_output_embeddings().weight = nn.Parameter(small.get_parameter(HEAD).detach())
    own = {name: leaf for name, leaf in own_tensors(small).items() if name in leaves}
    wanted = own | {name: x for name, x in small.named_parameters() if name not in towers}
    if problem := describe_mismatch(leaves, wanted):
        raise ValueError(
            f"{file} is not made from {source.name}: it {problem}. Name a GGUF file of this model."
        )
    runner = runner_on(small, leaves, device, source.read, weights_only=True)
    if model is source.empty or not machine.fits(2 * source.size, device):
        return functools.partial(quality.compare_streamed, reference, runner)
    decoded = dataclasses.replace(runner, load=functools.cache(runner.load))
    pair = Predictor.of(dense, reference), Predictor.of(small, decoded)
    return functools.partial(quality.compare_loaded, *pair)


def runner_on(
    model: Any,
    leaves: Mapping[str, Tensor | Compressed],
    device: torch.device,
    others: Load | None = None,
    *,
    weights_only: bool = False,
) -> Runner:
    """`model` on `leaves`, each decoded as it is used. By default `others` are its own buffers.

    `weights_only` says that no leaf rounds activations, which saves reading them all to find out.
    """
    own = own_tensors(model)
    given = {own[name]: name for name in leaves if name in own}
    hooks = {
        site: hook
        for name in (() if weights_only else given.values())
        for site, hook in activation_hooks({name: _without_weight(leaves[name], device)}).items()
    }

    def read(name: str) -> Tensor:
        if own[name] not in given:
            return own[name].clone() if others is None else others(name).to(own[name].dtype)
        leaf = leaves[given[own[name]]]
        values = leaf.moved(device).dense() if isinstance(leaf, Compressed) else leaf
        return values.to(own[name].dtype)

    return _streaming_runner(model, read, hooks, device)


def _tree_comparison(
    source: Source, file: Path, device: torch.device, stream: bool
) -> tuple[Any, Compare]:
    """The dense model, and its comparison with the leaves that `sf.save` wrote."""
    leaves, own = trees.named(load(file)), own_tensors(source.empty)
    if problem := describe_mismatch(leaves, {name: own[name] for name in leaves if name in own}):
        raise ValueError(
            f"{file} is not made from {source.name}: it {problem}. Name a file that holds what "
            "sf.finalize returned for this model."
        )
    if stream:
        dense = dense_runner(source, source.empty, device)
        small = runner_on(source.empty, leaves, device, source.read)
        return source.empty, functools.partial(quality.compare_streamed, dense, small)
    # The file may be made from the model in another dtype than it is published in.
    largest = max(leaves.values(), key=lambda leaf: leaf.shape.numel())
    model = source.load(device, largest.dtype)
    dense = dense_runner(source, model, device)
    small = runner_on(model, leaves, device, dense.load)
    small = dataclasses.replace(small, load=functools.cache(small.load))
    pair = Predictor.of(model), Predictor.of(model, small)
    return model, functools.partial(quality.compare_loaded, *pair)


def _without_weight(leaf: Tensor | Compressed, device: torch.device) -> Compressed | None:
    """What a leaf does to its activations, on `device`."""
    if not isinstance(leaf, Compressed):
        return None
    return Compressed(torch.empty(0), leaf.dtype, activations=leaf.activations).moved(device)


def _streaming_runner(
    model: Any, read: Load, hooks: Mapping[str, Any], device: torch.device
) -> Runner:
    return Runner(model, lambda name: read(name).to(device), hooks, device)
