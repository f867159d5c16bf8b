"""The commands and their options. Results go to standard output, and progress to standard error."""

import dataclasses
import enum
import functools
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from sparsefn import analysis, recipes
from sparsefn.base import outputs
from sparsefn.base.table import Table
from sparsefn.cli import (
    compression,
    evaluation,
    flags,
    language_model,
    machine,
    summary,
    timelines,
    windows,
)
from sparsefn.cli.documents import read_documents
from sparsefn.cli.gguf_output import GgufOutput
from sparsefn.cli.records import Document
from sparsefn.export.gguf.file import check_destination as check_file_destination
from sparsefn.export.huggingface.folder import check_destination
from sparsefn.export.huggingface.schemes import language_weights
from sparsefn.models.huggingface import usable_length
from sparsefn.recipes.documents import parse
from sparsefn.reporting.page import REPORT
from sparsefn.reporting.page import report as make_report
from sparsefn.storage.files import load
from sparsefn.storage.shards import RECIPE

app = typer.Typer(
    help="Prune and quantize PyTorch models.", no_args_is_help=True, add_completion=False
)
recipe_app = typer.Typer(help="Check, convert and plot recipes.", no_args_is_help=True)
app.add_typer(recipe_app, name="recipe")


class KvCache(enum.Enum):
    FP8 = "fp8"


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an input, or what sparsefn did not write.")
]
Model = Annotated[str, typer.Argument(help="A Hugging Face name or folder.")]
Source = Annotated[
    Path, typer.Argument(help="A recipe of ours, of SparseML or of Neural Compressor.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", help="NAME=VALUE: a variable, or a setting of all pruners."),
]
Samples = Annotated[int, typer.Option(min=1, help="Windows of text to calibrate on.")]
Length = Annotated[int, typer.Option(min=2, help="Tokens in each window.")]
Column = Annotated[str | None, typer.Option(help="The column of --data that holds the text.")]
Device = Annotated[
    str, typer.Option(help="Where the model runs. By default a GPU, if there is one.")
]
Stream = Annotated[
    bool | None,
    typer.Option(
        "--stream/--no-stream",
        help="Keep one block of weights in memory at a time. By default, if the model is too large.",
        show_default=False,
    ),
]
_OUT_OF_MEMORY = (
    "out of memory. For a language model, pass --stream, or lower --samples or --length. "
    "Compressing takes less with --solver fast, and least with --solver nearest."
)
_SCHEMES = "Such as W4A16 (the default), W8A8, FP8_DYNAMIC, FP8_BLOCK, NVFP4 or MXFP4. For GGUF, "
_SCHEMES += "llama.cpp's names, such as Q4_K_M, Q4_0 or Q8_0."
_DATA = "Text, JSON, JSON Lines, CSV, Parquet or a saved data set."
Texts = Annotated[
    list[Path] | None,
    typer.Option("--data", help=f"{_DATA} It may be repeated. With none, the model writes text."),
]


@app.command()
def compress(
    model: Model,
    out: Annotated[
        Path, typer.Option(help="A folder for vLLM or transformers, or a .gguf file for llama.cpp.")
    ],
    scheme: Annotated[str | None, typer.Option(help=_SCHEMES)] = None,
    size: Annotated[
        str | None, typer.Option(help="The most that a GGUF file may take, such as 90MB.")
    ] = None,
    template: Annotated[
        Path | None,
        typer.Option(help="A GGUF file of this model, if sparsefn does not know its architecture."),
    ] = None,
    bits: Annotated[
        int | None, typer.Option(min=2, max=8, help="Of each weight, in place of --scheme.")
    ] = None,
    group: Annotated[
        int | None,
        typer.Option(min=0, help="Inputs for each scale. 0 is all. By default 128, 64 or 32."),
    ] = None,
    sparsity: Annotated[str | None, typer.Option(help="Such as 0.5, 50% or 2:4.")] = None,
    width: Annotated[
        str | None, typer.Option(help="The share of each MLP's channels to remove, such as 0.25.")
    ] = None,
    heads: Annotated[
        str | None, typer.Option(help="The share of the attention heads to remove.")
    ] = None,
    layers: Annotated[
        str | None, typer.Option(help="How many layers to remove, or their share.")
    ] = None,
    experts: Annotated[
        str | None, typer.Option(help="How many experts of each layer to remove, or their share.")
    ] = None,
    recover: Annotated[
        str | None, typer.Option(help="How long to distil after removing, such as 90s or 10m.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Layers to leave alone: a name, a glob or 're:...'. It may be repeated."),
    ] = None,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Quantize the embedding and the head too.")
    ] = False,
    kv_cache: Annotated[
        KvCache | None,
        typer.Option(case_sensitive=False, help="Store scales for a KV cache in this format."),
    ] = None,
    solver: Annotated[str | None, typer.Option(help=f"One of {', '.join(flags.SOLVERS)}.")] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="In place of --scheme, --bits and --sparsity.")
    ] = None,
    overrides: Overrides = None,
    data: Texts = None,
    column: Column = None,
    samples: Samples = 32,
    length: Length = 512,
    device: Device = "auto",
    stream: Stream = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compress a language model in one shot to a folder or a GGUF file, and measure what was lost."""
    removal = width, heads, layers, experts, recover
    asked = flags.Flags(
        scheme, bits, group, sparsity, tuple(ignore or ()), embeddings, solver, size, *removal
    )
    is_gguf = out.suffix.lower() == ".gguf"
    asked.require_suited(is_gguf, template, kv_cache)
    if overrides and recipe is None:
        raise ValueError("--set changes a recipe. Pass --recipe, or leave it out.")
    plan = asked.recipe(is_gguf) if recipe is None else asked.beside(_recipe(recipe, overrides))
    if plan.removal and template is not None:
        raise ValueError(
            "a --template has the sizes of the whole model. Write the smaller one to a folder, convert "
            "that with llama.cpp, and compress the folder with its file as the template."
        )
    inputs = [Path(model), *(data or ()), *filter(None, [recipe, template])]
    check = check_file_destination if is_gguf else functools.partial(check_destination, recipe="")
    check(out, overwrite=overwrite, inputs=inputs)
    documents = [one for texts in _documents(data, column).values() for one in texts]

    def planned(job: compression.Job) -> compression.Job:
        source, own, gguf = job.source, plan, None
        if is_gguf:
            says_types = recipe is not None and (plan.has_links or not plan.removal)
            gguf = GgufOutput.of(source, asked, template, says_types)
            own, reasons = plan if says_types else gguf.smallest_recipe(), gguf.reasons
        elif recipe is None and plan.has_links:
            unreached = compression.unreached_weights(source, job.device)
            given = dataclasses.replace(asked, unreached=unreached)
            own, reasons = given.recipe(), given.reasons(source.empty)
        else:
            reasons = language_weights(source.empty)[1]
        return dataclasses.replace(job, recipe=own, reasons=reasons, gguf=gguf)

    job = compression.Job(
        source=language_model.open_model(model),
        recipe=plan,
        solver=asked.chosen_solver(plan),
        kv_cache=kv_cache and kv_cache.value,
        documents=documents,
        samples=samples,
        length=length,
        device=machine.chosen_device(device),
        stream=stream,
        out=out,
        overwrite=overwrite,
        inputs=inputs,
    )
    table = compression.compress(job, planned)
    typer.echo(table.to_json() if as_json else summary.described(table))


@app.command()
def evaluate(
    model: Model,
    small: Annotated[
        str, typer.Argument(help="Its compressed form: a folder, a Hugging Face name or a file.")
    ],
    data: Texts = None,
    column: Column = None,
    samples: Annotated[int, typer.Option(min=1, help="The most windows of each text.")] = 32,
    length: Length = 512,
    device: Device = "auto",
    stream: Stream = None,
    as_json: Json = False,
) -> None:
    """Perplexity, KL to the dense model and top-token agreement, on each text."""
    texts, where = _documents(data, column), machine.chosen_device(device)
    source = language_model.open_model(model)
    _show(evaluation.evaluate(source, small, texts, samples, length, where, stream), as_json)


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A GGUF or safetensors file, or a folder.")],
    as_json: Json = False,
) -> None:
    """Sparsity, bits and bytes by layer."""
    _show(analysis.checkpoint(path), as_json)


@app.command()
def report(
    model: Model,
    small: Annotated[
        Path, typer.Argument(help="What sf.save wrote, or a folder from `sparsefn compress`.")
    ],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    data: Annotated[Path | None, typer.Option(help=f"For FLOPs and errors. {_DATA}")] = None,
    samples: Samples = 4,
    length: Length = 128,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write one page that compares a compressed model with the float one."""
    outputs.check_file(out, REPORT, overwrite=overwrite, inputs=filter(None, [small, data]))
    folder = language_model.model_folder(model)
    loaded = language_model.load_model(folder, language_model.float_config(model, folder))
    stored = analysis.checkpoint(small) if (small / "config.json").exists() else None
    tree = load(small) if stored is None else language_model.exported_weights(loaded, small)
    batches = None
    if data is not None:
        tokenizer = language_model.load_tokenizer(model, folder)
        length = usable_length(loaded, length)
        found = windows.windows_of(tokenizer, read_documents(data), length, 2 * samples)
        batches = windows.split_windows(found, samples, length, str(data))[0]
    page = make_report(loaded, tree, batches=batches, stored=stored, title=model)
    page.save(out, overwrite=overwrite)
    _show(Table({}, f"Wrote {out}", page.tables["layers"].summary), as_json)


@recipe_app.command()
def check(source: Source, overrides: Overrides = None, as_json: Json = False) -> None:
    """Read a recipe, and list what it does."""
    _show(timelines.outline(_recipe(source, overrides), str(source)), as_json)


@recipe_app.command()
def convert(
    source: Source,
    out: Annotated[Path | None, typer.Option(help="By default it is printed.")] = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a recipe in our format."""
    recipe = _recipe(source, overrides)
    if out is None:
        typer.echo(json.dumps(recipe.data, indent=1) if as_json else recipe.to_yaml().rstrip())
        return
    if not overwrite:  # either may be a folder that holds the recipe
        outputs.refuse_inputs([out, out / RECIPE], [source, source / RECIPE])
    recipe.save(out, overwrite=overwrite)
    _show(Table({}, f"Wrote {out}"), as_json)


@recipe_app.command()
def plot(
    source: Source,
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")] = Path("recipe.png"),
    steps_per_epoch: Annotated[int, typer.Option(min=1)] = 100,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the curves, and draw nothing.")
    ] = False,
) -> None:
    """Draw sparsity and learning rate over time."""
    curves = timelines.curves(_recipe(source, overrides), steps_per_epoch)
    if not as_json:
        timelines.draw(curves, out, overwrite=overwrite)
    _show(curves if as_json else Table({}, f"Wrote {out}"), as_json)


@recipe_app.command()
def schema() -> None:
    """Print the JSON Schema of our format."""
    typer.echo(json.dumps(recipes.json_schema(), indent=1))


def main(arguments: list[str] | None = None) -> int:
    # Arrow's own allocator reserves a gigabyte, which would count against a limit on memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        return int(app(arguments, prog_name="sparsefn", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if _is_out_of_memory(error):
            print(f"sparsefn: {_OUT_OF_MEMORY}", file=sys.stderr)
            return 1
        usage = hasattr(error, "format_message")
        if not usage and not isinstance(error, ValueError | OSError | ImportError):
            raise
        if message := " ".join((error.format_message() if usage else str(error)).split()):  # type: ignore[attr-defined]
            message = message.replace("overwrite=True", "--overwrite")
            message = re.sub(r"\btemplate=", "--template", message)
            print(f"sparsefn: {message}", file=sys.stderr)
        return 2 if usage else 1


def _is_out_of_memory(error: Exception) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _documents(paths: list[Path] | None, column: str | None) -> dict[str, list[Document]]:
    if column is not None and not paths:
        raise ValueError("--column goes with --data. Pass that, or leave it out.")
    return {str(path): read_documents(path, column) for path in paths or ()}


def _recipe(path: Path, overrides: list[str] | None) -> recipes.Recipe:
    pairs = [item.partition("=") for item in overrides or ()]
    if bad := [name for name, sign, _ in pairs if not sign]:
        raise ValueError(f"--set takes NAME=VALUE, not {bad[0]!r}")
    return recipes.load(path, **{name: parse(value) for name, _, value in pairs})


def _show(table: Table, as_json: bool) -> None:
    typer.echo(table.to_json() if as_json else repr(table))
