"""Exporting a compressed model to ONNX: trace it, choose its kernels, run it, and only then name it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from sparsefn.base import outputs
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike
from sparsefn.base.progress import spinner
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree, map_tensors
from sparsefn.base.validation import format_names
from sparsefn.export import ranges
from sparsefn.export.huggingface.kv_cache import cached_signatures
from sparsefn.export.integers import to_cpu_float32
from sparsefn.export.layer_table import require_support
from sparsefn.export.onnx import checking, choosing, runtimes, writing
from sparsefn.export.onnx.axes import settle_axes
from sparsefn.export.onnx.lowering import Traced, lower
from sparsefn.export.onnx.plan import Choices, Kernel
from sparsefn.export.onnx.signature import Axes, Signature, forward_signature, renamed
from sparsefn.export.onnx.tables import UNUSED, kernel_table, onnx_support
from sparsefn.export.onnx.tracing import traces
from sparsefn.export.verify import with_margin
from sparsefn.formats.compressed import dense, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.batches import call_of, require_several
from sparsefn.models.huggingface import traceable_experts
from sparsefn.models.isolation import run_in_eval_mode

_LOWEST_OPSET = 18  # that of torch's exporter
_SMALL = 2**20  # weights. With fewer, narrowing costs much accuracy and saves little time
_KERNELS = ("fastest", "integer", "float")


def onnx(
    model: nn.Module,
    small: Tree,
    example: Any,
    path: PathLike,
    *,
    runtime: Literal["onnxruntime", "openvino", "tensorrt"] = "onnxruntime",
    batches: Iterable[Any] | None = None,
    kernels: Literal["fastest", "integer", "float"] = "fastest",
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    axes: Axes | None = None,
    opset: int = 21,
    cache: bool = False,
    exact: bool = False,
    overwrite: bool = False,
) -> Table:
    """Writes `model` as an ONNX file with the codes and scales of `small`, and checks it.

    The file is loaded and run before it takes its name. Each output must satisfy
    `|export - float| <= 1.25 |apply - float| + 0.002 |float|`, and layers that break this get a more
    exact kernel. The graph computes in float32. Weights of over 2 GB go in a second file.

    Args:
        model: the module, which gives the computation.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        example: one batch, to trace and to time the model with.
        path: the file to write.
        runtime: whose operators to write, and where to run the check. A file for "tensorrt" follows
            that runtime's rules, and is checked in ONNX Runtime.
        batches: a few batches of real data to run the check on, in place of `example`.
        kernels: "fastest" times the file on this CPU, and takes float kernels on the same codes if
            they are clearly faster. "integer" does not, and "float" always does.
        input_names: names for the first inputs. By default they are those of `forward`'s arguments.
        output_names: names for the first outputs.
        axes: exactly which axes are free, as in `{"image": {0: "batch"}}`. By default the batch, the
            sequence and an image's size are free wherever the model allows.
        opset: the version of ONNX's operators, from 18 up.
        cache: take and return the KV cache, to decode token by token. The encoder of an
            encoder-decoder model goes in a second file, such as `model.encoder.onnx`.
        exact: round wherever `sf.apply` does and nowhere else, at a cost in speed.
        overwrite: replace a file that this function did not write.

    Returns:
        A row for each compressed weight, with its `kernel`, the integer `operator` that the runtime
        made of it, and the `reason` if it is not the fastest kernel.

    Raises:
        ValueError: if ONNX cannot express a layer (`sf.export.support` lists them), if no choice of
            kernels passes the check, or if `path` holds something else.
        OSError: if the file cannot be written.

    >>> import tempfile
    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 4))
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table = sf.export.onnx(model, small, torch.randn(2, 32), f"{folder}/model.onnx")
    >>> table["0.weight"]["operator"]
    'MatMulNBits'
    """
    _require_options(runtime, kernels, opset)
    model, small = model_state.without_parametrizations(model, small)
    leaves = {n: to_cpu_float32(x) for n, x in model_state.by_own_name(model, small).items()}
    require_support("ONNX", onnx_support(model, leaves))
    outputs.check_file(path, writing.EXPORT, overwrite=overwrite)
    model = _float_model(model, leaves)

    def signatures_of(batch: Any) -> dict[str, Signature]:
        batch = map_tensors(to_cpu_float32, batch)
        found = cached_signatures(model, batch) if cache else {"": forward_signature(model, batch)}
        return found | {"": found[""].with_inputs_named(input_names)}

    signatures = signatures_of(example)
    signatures[""] = signatures[""].with_axes(axes)
    checks = (
        [signatures_of(x) for x in _like(example, batches, model)] if batches is not None else []
    )
    paths = {part: _path_of(path, part) for part in signatures}
    for own in paths.values():
        outputs.check_file(own, writing.EXPORT, overwrite=overwrite)
    tables = []
    with spinner("Exporting to ONNX"), traceable_experts(model), contextlib.ExitStack() as drafts:
        for part, signature in signatures.items():
            draft = drafts.enter_context(writing.replacing_model(paths[part], overwrite))
            names = _output_names(model, signature, None if part else output_names)
            examples = [check[part].inputs for check in checks] or [signature.inputs]
            choices = Choices(runtime, exact, decoding=cache and not part)
            for traced in traces(model, leaves, signature, names, opset):
                checker = checking.Checker(model, traced, signature, examples, draft)
                if _holds_at_size_one(checker, choices):
                    break
            try:
                tables.append(_write(checker, choices, kernels))
            except runtimes.RuntimeFailure as failure:
                raise ValueError(
                    f"{path} was not written, as {runtimes.RUNTIMES[runtime]} cannot run it: "
                    f"{failure}. Try another opset= or runtime=, or use sf.export.module."
                ) from failure
    return functools.reduce(_joined, tables)


def _holds_at_size_one(checker: checking.Checker, choices: Choices) -> bool:
    """The tracer takes a free axis for a long one, which is wrong if the model squeezes it."""
    signature = checker.signature
    sizes = [signature.inputs[n].shape[axis] for n, axes in signature.axes.items() for axis in axes]
    if 1 not in sizes or not checking.fits_in_memory(checker.traced.leaves):
        return True
    in_float = choosing.in_float(choices, list(checker.traced.leaves), "")
    return checker.agrees(in_float, signature.inputs) is not False


def _write(checker: checking.Checker, choices: Choices, kernels: str) -> Table:
    """Leaves the chosen variant in the checker's draft."""
    model, traced, draft = checker.model, checker.traced, checker.draft
    leaves = traced.leaves
    if recipe := recipe_of(leaves):
        traced.model.metadata_props["sparsefn.recipe"] = recipe
    choices = dataclasses.replace(
        choices,
        narrows=sum(leaf.shape.numel() for leaf in leaves.values()) >= _SMALL,
        ranges=ranges.recorded_ranges(model, leaves),
        precise=choosing.reading_raw_inputs(traced),
    )
    layers = [n for n, found in lower(traced, choices).kernels.items() if found != {Kernel.FLOAT}]
    in_float = choosing.in_float(choices, layers, 'kernels="float" was asked for')
    choices = in_float if kernels == "float" else choices
    if not checking.fits_in_memory(leaves):
        settle_axes(traced.model, checker.signature._replace(others=()), lambda _: True)
        draft.save((lowered := lower(traced, choices)).model)
        checking.require_valid(draft)
        checking.require_same_tensors(draft, lowered.model)
        table = kernel_table(model, leaves, lowered, choices, None)
        table.summary["checked"] = "tensor by tensor, as it is too large to run here"
        return table
    fixed = settle_axes(
        traced.model, checker.signature, functools.partial(checker.agrees, in_float)
    )
    checker.examples = _fitting(checker.examples, traced)
    checker.vary_example()
    choices = _chosen(checker, choices, layers, kernels == "fastest")
    checker.last = None
    draft.save((lowered := lower(traced, choices)).model)
    checking.require_valid(draft)
    session = runtimes.load(choices.runtime, draft.path, inspect=True)
    found = checker.outputs(session)
    fix = "Even float kernels do not, so torch.onnx has traced it wrongly. Use sf.export.module"
    checker.reference.require(found, "the ONNX file", fix)
    table = kernel_table(model, leaves, lowered, choices, session.integer_operators)
    table.summary["share_of_allowed_error"] = checker.reference.excess(found)
    if fixed:
        table.summary["fixed_axes"] = fixed
    return table


def _chosen(checker: checking.Checker, choices: Choices, layers: list[str], timed: bool) -> Choices:
    model, leaves, signature = checker.model, checker.traced.leaves, checker.signature
    run = checker.run_on(checker.examples)
    widened = functools.partial(ranges.widened_ranges, dict(choices.ranges), model, leaves, run)
    in_float = choosing.in_float(choices, layers, "")
    passes = with_margin(checker.excess, in_float, checker.reference.aim(leaves))
    choices = choosing.repaired(choices, layers, passes, widened)
    if not (timed and layers) or choices.runtime == "tensorrt":
        return choices
    samples = max((len(x) for x in signature.inputs.values() if x.ndim > 1), default=1)
    return choosing.fastest(choices, layers, signature.inputs, samples, checker.load, passes)


def _require_options(runtime: str, kernels: str, opset: int) -> None:
    highest = import_optional("onnx.defs", "onnx").onnx_opset_version()
    import_optional("onnxscript", "onnx")
    runtimes.require_runtime(runtime)
    if kernels not in _KERNELS:
        raise ValueError(f"kernels must be one of {format_names(_KERNELS)}, not {kernels!r}")
    if type(opset) is not int or not _LOWEST_OPSET <= opset <= highest:
        raise ValueError(f"opset must be from {_LOWEST_OPSET} to {highest}, not {opset!r}")


def _float_model(model: nn.Module, leaves: dict[str, Any]) -> nn.Module:
    """A copy in float32 on the CPU. A module that has no weights of its own gets those of `leaves`."""
    own = {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}
    own |= dense({name: leaves[name] for name, x in own.items() if x.is_meta and name in leaves})
    return model_state.copy_with(model, own).to("cpu", torch.float32).eval()


def _like(example: Any, batches: Iterable[Any], model: nn.Module) -> list[Any]:
    """The batches without their labels, or any other keyword that the example lacks."""
    found: list[Any] = []
    for batch in require_several(batches):
        args, kwargs = call_of(model, batch)
        found.append(args or {key: kwargs[key] for key in example if key in kwargs})
    if not found:
        raise ValueError("batches is empty. Pass some, or leave it out to check on the example.")
    return found


def _fitting(examples: Sequence[Leaves], traced: Traced) -> list[Leaves]:
    """The examples that have the sizes which the graph fixes. A loader's last batch may not."""
    shapes = {value.name: value.shape for value in traced.model.graph.inputs}

    def fits(inputs: Leaves) -> bool:
        return list(inputs) == list(shapes) and all(
            own == size or not isinstance(size, int | None)
            for name, x in inputs.items()
            for own, size in itertools.zip_longest(x.shape, shapes[name])
        )

    if found := [inputs for inputs in examples if fits(inputs)]:
        return found
    takes = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    raise ValueError(f"none of the batches fits the graph, which takes {takes}. Pass some that do.")


def _output_names(model: nn.Module, signature: Signature, given: Sequence[str] | None) -> list[str]:
    inputs = [x.clone() for x in signature.inputs.values()]
    with torch.no_grad():
        own = list(run_in_eval_mode(model, lambda: signature.call(model, *inputs)))
    names = renamed(own, given, "output_names")
    if shared := [name for name in names if name in signature.inputs]:
        raise ValueError(f"{format_names(shared)} cannot name both an input and an output.")
    return names


def _path_of(path: PathLike, part: str) -> Path:
    own = Path(path)
    return own.with_name(f"{own.stem}.{part}{own.suffix}") if part else own


def _joined(first: Table, second: Table) -> Table:
    """The table of two graphs. A layer that only one of them runs has its row from that one."""
    rows = {
        name: second[name] if row.get("reason") == UNUSED else row for name, row in first.items()
    }
    summary = second.summary | first.summary
    if (key := "share_of_allowed_error") in summary:
        summary[key] = max(first.summary[key], second.summary[key])
    return Table(rows, first.title, summary)
