"""The commands and their options. Results go to standard output, and progress to standard error."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from sparsefn import analysis, recipes
from sparsefn.base import outputs
from sparsefn.base.table import Table
from sparsefn.cli import language_model, timelines
from sparsefn.export.huggingface.folder import check_destination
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
_DATA = "UTF-8 text, or .jsonl with a 'text' in each line."


@app.command()
def compress(
    model: Model,
    data: Annotated[Path, typer.Option(help=_DATA)],
    out: Annotated[Path, typer.Option(help="The folder to write, for transformers to load.")],
    recipe: Annotated[Path | None, typer.Option(help="In place of --sparsity and --bits.")] = None,
    sparsity: Annotated[str | None, typer.Option(help="Such as 0.5, 50% or 2:4.")] = None,
    bits: Annotated[int | None, typer.Option(min=2, max=8, help="Of each weight.")] = None,
    group: Annotated[
        int | None,
        typer.Option(min=0, help="Inputs for each scale. 0 is all. By default 128, 64 or 32."),
    ] = None,
    overrides: Overrides = None,
    samples: Samples = 32,
    length: Length = 512,
    device: Annotated[str, typer.Option(help="Where the model runs.")] = "cpu",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compress a causal language model in one shot, and give its perplexity before and after."""
    if (recipe is None) == (sparsity is None and bits is None):
        raise ValueError("pass either --recipe, or --sparsity, --bits or both")
    if overrides and recipe is None:
        raise ValueError("--set changes a recipe. Pass --recipe, or leave it out.")
    if group is not None and bits is None:
        raise ValueError("--group goes with --bits. Pass that, or leave it out.")
    inputs = [path for path in (Path(model), data, recipe) if path is not None]
    check_destination(out, recipe="", overwrite=overwrite, inputs=inputs)
    plan = None if recipe is None else _recipe(recipe, overrides)
    pruning = language_model.pruning_links(sparsity)
    loaded, tokenizer = language_model.load_model(model, device)
    calibration, tests = language_model.token_windows(loaded, tokenizer, data, samples, length)
    plan = plan or language_model.recipe_for(loaded, pruning, bits, group)
    table = language_model.compress(
        loaded, tokenizer, plan, calibration, tests, out, overwrite=overwrite, inputs=inputs
    )
    _show(table, as_json)


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A safetensors file, or a folder of them.")],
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
    loaded, tokenizer = language_model.load_model(
        model, "cpu", causal=False, tokenizes=data is not None
    )
    stored = analysis.checkpoint(small) if (small / "config.json").exists() else None
    tree = load(small) if stored is None else language_model.exported_weights(loaded, small)
    batches = (
        None
        if data is None
        else language_model.token_windows(loaded, tokenizer, data, samples, length)[0]
    )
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
    try:
        return int(app(arguments, prog_name="sparsefn", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        usage = hasattr(error, "format_message")
        if not usage and not isinstance(error, ValueError | OSError | ImportError | MemoryError):
            raise
        if message := " ".join((error.format_message() if usage else str(error)).split()):  # type: ignore[attr-defined]
            message = message.replace("overwrite=True", "--overwrite")
            print(f"sparsefn: {message}", file=sys.stderr)
        return 2 if usage else 1


def _recipe(path: Path, overrides: list[str] | None) -> recipes.Recipe:
    pairs = [item.partition("=") for item in overrides or ()]
    if bad := [name for name, sign, _ in pairs if not sign]:
        raise ValueError(f"--set takes NAME=VALUE, not {bad[0]!r}")
    return recipes.load(path, **{name: parse(value) for name, _, value in pairs})


def _show(table: Table, as_json: bool) -> None:
    typer.echo(table.to_json() if as_json else repr(table))
