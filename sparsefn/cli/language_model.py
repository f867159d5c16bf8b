"""From a Hugging Face model and a file of text to a compressed folder."""

from __future__ import annotations

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from sparsefn import analysis, export, recipes
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.progress import progress
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.core.finalize import finalize
from sparsefn.export.huggingface.folder import check_destination
from sparsefn.export.layer_table import require_support
from sparsefn.formats.compressed import recipe_of
from sparsefn.models.huggingface import config_value
from sparsefn.models.runner import Runner
from sparsefn.models.weights import weights
from sparsefn.oneshot.run import oneshot
from sparsefn.recipes.documents import call
from sparsefn.solving.solvers import nearest

_MOST_CHARACTERS = 2**24  # more than any calibration reads
_MOST_TESTS = 32


def load_model(
    name: str, device: str, *, causal: bool = True, tokenizes: bool = True
) -> tuple[Any, Any]:
    """Loads a float model in eval mode, and its tokenizer if `tokenizes`."""
    hf = import_optional("transformers", "transformers")
    if not sys.stderr.isatty():
        hf.logging.disable_progress_bar()
    if not Path(name).is_dir() and (Path(name).exists() or name.startswith((".", "/"))):
        raise ValueError(f"{name} is no folder. Name the model's folder, or its Hugging Face name.")
    config = hf.AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized already. Start from the float model.")
    kind = (
        hf.AutoModelForCausalLM
        if causal
        else getattr(hf, (config.architectures or [""])[0], hf.AutoModel)
    )
    try:
        model, found = kind.from_pretrained(name, output_loading_info=True, use_safetensors=True)
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged ({error}). Copy them again.") from None
    if causal and found["missing_keys"]:
        raise ValueError(f"{name} is no causal language model. Use sf.oneshot.")
    try:
        model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {device} cannot be used: {error}") from None
    return model.eval(), hf.AutoTokenizer.from_pretrained(name) if tokenizes else None


def token_windows(
    model: Any, tokenizer: Any, path: Path, samples: int, length: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Windows to calibrate on, and others to test on, spread over the text."""
    length = min(length, config_value(model, "max_position_embeddings") or length)
    tokens = tokenizer(read_text(path), return_tensors="pt", verbose=False).input_ids.to(
        model.device
    )
    whole = list(tokens[:, : tokens.shape[1] // length * length].split(length, 1))
    if tokens.shape[1] < 2 * length:
        raise ValueError(
            f"{path} has {tokens.shape[1]} tokens, too few. Pass more text, or a lower --length."
        )
    tests = min(_MOST_TESTS, samples, len(whole) // 2)
    count = min(len(whole), samples + tests)
    spread = [whole[at * len(whole) // count] for at in range(count)]
    test_indices = {at * count // tests for at in range(tests)}
    calibration = [window for at, window in enumerate(spread) if at not in test_indices]
    return calibration, [spread[at] for at in sorted(test_indices)]


def pruning_links(sparsity: str | None) -> list[Any]:
    """The links of a recipe for `--sparsity`."""
    if sparsity is None:
        return []
    if found := re.fullmatch(r"([1-9]\d?):([1-9]\d?)", sparsity):
        n, m = map(int, found.groups())
        if n < m:
            return [call("prune", sparsity=1 - n / m, pattern=call("n_of_m", n=n, m=m))]
    elif re.fullmatch(r"0?\.\d+|0", sparsity):
        return [call("prune", sparsity=float(sparsity))]
    elif re.fullmatch(r"\d\d?(\.\d+)?%", sparsity):
        return [call("prune", sparsity=float(sparsity[:-1]) / 100)]
    raise ValueError("--sparsity must be below 1 and like 0.5, 50% or 2:4")


def recipe_for(model: Any, links: list[Any], bits: int | None, group: int | None) -> recipes.Recipe:
    """The recipe of `links`, followed by the quantizer that `--bits` and `--group` ask for."""
    if bits is not None:
        widths = [
            layout.features(model.get_parameter(n).shape)[1] for n, layout in weights(model).items()
        ]
        if group is None and bits < 8:
            group = next((size for size in (128, 64, 32) if math.gcd(*widths) % size == 0), None)
        links = [*links, call("quantize", format=call("integer", bits=bits, group=group or None))]
    return recipes.load({"solver": "refit", "chain": links})


def compress(
    model: Any,
    tokenizer: Any,
    recipe: recipes.Recipe,
    calibration: list[Tensor],
    tests: list[Tensor],
    out: Path,
    *,
    overwrite: bool,
    inputs: list[Path],
) -> Table:
    """Compresses the model, exports it to `out`, and returns perplexity and size before and after."""
    tx = recipe.build(model, 1, optimizer=False, teacher=False, example=calibration[0])
    params = dict(model.named_parameters())

    def compressed(batches: list[Tensor], solver: Any) -> Tree:
        return finalize(tx, *oneshot(tx, params, model=model, batches=batches, solver=solver))

    # A rehearsal finds what the folder cannot hold before the long work, and not after it.
    rehearsal = compressed([calibration[0][:, :16]], nearest())
    require_support("compressed-tensors", export.support("huggingface", model, rehearsal))
    check_destination(out, tokenizer, recipe_of(rehearsal), overwrite=overwrite, inputs=inputs)
    del rehearsal
    before = _perplexity(Runner.of(model), tests)
    small = compressed(calibration, recipe.solver)
    export.huggingface(model, small, out, tokenizer=tokenizer, overwrite=overwrite)
    rows = {
        "before": {"perplexity": before, **_sizes(analysis.layers(model))},
        "after": {
            "perplexity": _perplexity(Runner.of(model, small), tests),
            **_sizes(analysis.checkpoint(out)),
        },
    }
    return Table(
        rows, f"Wrote {out}", {"calibration_windows": len(calibration), "test_windows": len(tests)}
    )


def exported_weights(model: Any, folder: Path) -> Tree:
    """The weights of a folder that transformers loads, in floats."""
    loaded = type(model).from_pretrained(folder)
    with torch.no_grad():
        loaded(torch.zeros(1, 1, dtype=torch.int64))  # which unpacks them
    return {
        name: loaded.get_parameter(name).detach().to(leaf.dtype)
        for name, leaf in model.named_parameters()
    }


def _sizes(table: Table) -> dict[str, Any]:
    return {key: table.summary[key] for key in ("bytes", "bits", "sparsity")}


def _perplexity(runner: Runner, tests: list[Tensor]) -> float:
    losses = [
        F.cross_entropy(runner.run(((ids,), {})).logits[0, :-1].float(), ids[0, 1:])
        for ids in progress(tests, "Taking perplexity")
    ]
    return float(torch.stack(losses).mean().exp())


def read_text(path: Path) -> str:
    """The start of a text file, or the "text" of each line of a JSON Lines file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            text += file.readline() if is_json else ""  # the rest of the last line
        is_text = text.count("\0") <= len(text) / 10  # UTF-16 may decode, with many NULs
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.")
    if not is_json:
        return text
    texts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            texts += [json.loads(line)["text"] + "\n\n"] if line.strip() else []
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ValueError(
                f'{path}, line {number}: each line must be one JSON object with a "text"'
            ) from None
    return "".join(texts)
