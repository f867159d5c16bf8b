"""`sparsefn compress`: from a model's files to a folder or a GGUF file, in memory or streamed."""

from __future__ import annotations

import contextlib
import math
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from sparsefn import analysis, recipes
from sparsefn.base import trees
from sparsefn.base.memory import free_bytes
from sparsefn.base.progress import logging_every_stage, print_line
from sparsefn.base.table import Table
from sparsefn.cli import evaluation, machine, other_texts, slimming, summary, windows
from sparsefn.cli.gguf_output import GgufOutput
from sparsefn.cli.language_model import Source
from sparsefn.cli.records import Document
from sparsefn.core.finalize import finalize
from sparsefn.core.transform import Transform
from sparsefn.export.gguf.plan import plan_tensors
from sparsefn.export.huggingface.folder import check_destination, write_folder
from sparsefn.export.huggingface.plan import plan_folder
from sparsefn.export.huggingface.ranges import needs_ranges
from sparsefn.export.huggingface.schemes import language_weights
from sparsefn.formats.compressed import Compressed
from sparsefn.models.graph import record_operations
from sparsefn.models.huggingface import usable_length
from sparsefn.models.state import by_own_name
from sparsefn.models.tokenizer import sample_text
from sparsefn.oneshot.block_files import BlockFiles
from sparsefn.oneshot.calibration import Blend, Calibration
from sparsefn.oneshot.from_checkpoint import oneshot_checkpoint
from sparsefn.oneshot.run import oneshot
from sparsefn.oneshot.self_generation import blended, own_text
from sparsefn.oneshot.streamable import NotStreamable, planned_leaves, require_streaming_solver
from sparsefn.slimming.slim import before_rounding, require_use
from sparsefn.solving.solvers import Reparametrization, Solver, nearest, refit
from sparsefn.storage.files import load, save
from sparsefn.storage.shards import Checkpoint

PROGRESS = ".sparsefn-progress"
"""In the output folder, or after the name of a file: the work that an interrupted run goes on from."""

_COPIES = (
    4  # of the model's size: the dense one, the solved one, its codes, and the folder reloaded
)
_LARGEST_SHARD, _SHARDS_IN_MEMORY = 5 * 10**9, 8
_PROBE = 16  # tokens
_SEED = 0

Leaves = Mapping[str, Tensor | Compressed]
Windows = tuple[list[Tensor], list[Tensor]]
"""Those to calibrate on, and those to test on."""


@dataclass(frozen=True)
class Job:
    """What the command was asked to do.

    Attributes:
        solver: None is the default one.
        reasons: why each weight that is left alone is so.
        documents: with none, the model writes its own.
        stream: None decides by the memory that is free.
        inputs: the files and folders that the output may not replace.
        gguf: None if the output is a folder. If it has choices to make, `recipe` only stands in.
    """

    source: Source
    recipe: recipes.Recipe
    solver: Solver | Reparametrization | None
    kv_cache: Literal["fp8"] | None
    documents: Sequence[Document]
    samples: int
    length: int
    device: torch.device
    stream: bool | None
    out: Path
    overwrite: bool
    inputs: Sequence[Path]
    reasons: Mapping[str, str] = field(default_factory=dict)
    gguf: GgufOutput | None = None

    @property
    def progress(self) -> Path:
        return self.out.with_name(self.out.name + PROGRESS) if self.gguf else self.out / PROGRESS

    @property
    def is_gguf(self) -> bool:
        return self.out.suffix.lower() == ".gguf"

    @property
    def has_chain(self) -> bool:
        return self.is_gguf or self.recipe.has_links

    @property
    def solves(self) -> bool:
        return not (isinstance(self.solver, Solver) and self.solver.solve is None)


def compress(job: Job, planned_for: Callable[[Job], Job]) -> Table:
    """Writes the output, and returns its quality and size beside the dense model's.

    All that can be refused is refused before the long work.

    Args:
        planned_for: fills in the recipe, the reasons and the file for a job's source.
    """
    source, length = job.source, usable_length(job.source.empty, job.length)
    text = _given_text(job, length)
    probe = text[0][0][:, :_PROBE] if text else _probe_tokens(source, length)
    asked, cut, removed = job, _slimming(job), dict[str, Any]()
    job = planned_for(_for_smaller(job, cut.outline(probe)) if cut else job)
    work = job.progress / _job_key(job, text)
    if not job.gguf:
        options: dict[str, Any] = {
            "overwrite": job.overwrite,
            "inputs": [*job.inputs, source.folder],
        }
        check_destination(job.out, source.tokenizer, job.recipe.to_yaml(), **options)
    model, tx, planned = _rehearsed(job, probe, resumes=work.exists())
    if job.gguf:
        job.gguf.require_held(model, planned)
    runs_for_ranges = not job.gguf and needs_ranges(plan_folder(model, planned, job.kv_cache))
    streams, notes = model is source.empty, _notes(job, model, planned)
    if streams and job.out.exists() and job.out.samefile(source.folder):
        raise ValueError(
            f"a streamed model is read until the end, so it cannot replace {job.out}. Write "
            "somewhere else, or pass --no-stream."
        )
    del planned

    with logging_every_stage():
        how = "one block at a time" if streams else "in memory"
        print_line(f"Compressing {source.name} on {job.device}, {how}")
        dense = cut.dense if cut else model
        calibration, tests = _blend(asked, dense, text, length, work if streams else None)
        if cut:
            del job, model, tx
            smaller, calibration, table = cut.run(calibration, _spare_text(asked, text, length))
            job = planned_for(_for_smaller(asked, smaller))
            model, tx, planned = _rehearsed(job, probe, resumes=False)
            notes, removed = _notes(job, model, planned), {"removed": table, **table.summary}
            del planned
        if job.gguf and job.gguf.choices:
            tx = _with_chosen_types(job, job.gguf, model, calibration, work if streams else None)
        if streams:
            written = _streamed(job, tx, calibration, work / "blocks", runs_for_ranges)
        else:
            written = _in_memory(job, model, tx, calibration)
        comparison = evaluation.gguf_comparison if job.gguf else evaluation.folder_comparison
        compare = comparison(source, dense, job.out, job.device)
        tally = compare(tests, "Testing the file" if job.gguf else "Testing the folder")
        others = other_texts.figures_on(compare, source, length, job.samples)
        del compare
    before = analysis.checkpoint(source.folder) if streams else analysis.layers(dense)
    sizes = [before.summary, analysis.checkpoint(job.out).summary]
    if job.gguf:  # with its tokenizer
        sizes[1] = {**sizes[1], "bytes": job.out.stat().st_size}
    shutil.rmtree(job.progress, ignore_errors=True)
    own_tokens = sum(map(torch.numel, calibration.own))
    facts = {
        "calibration_windows": len(text[0]) if text else own_tokens // length,
        "test_windows": sum(map(torch.numel, tests)) // length,
        "own_tokens": own_tokens,
        "text": "--data" if text else evaluation.OWN_TEXT,
        "streamed": streams,
        **others,
        **removed,
    }
    return summary.summary_table(job.out, tally, sizes, facts, notes, written)


def unreached_weights(source: Source, device: torch.device) -> tuple[str, ...]:
    """Those in a multimodal model's own blocks that only pictures or sounds reach."""
    if source.empty.config.get_text_config() is source.empty.config:
        return ()
    runner = evaluation.dense_runner(source, source.empty, device)
    operations = record_operations(runner, ((_probe_tokens(source, _PROBE),), {}))
    used = {name for operation in operations for name in operation.leaves}
    names = language_weights(source.empty)[0]
    return tuple(name for name in names if name not in used and "expert" not in name)


def _slimming(job: Job) -> slimming.Slimming | None:
    if (removal := job.recipe.removal) is None:
        return None
    require_use(job.solver, job.has_chain)
    if job.is_gguf:
        plan_tensors(job.source.empty)
    fits = machine.fits(_COPIES * job.source.size, job.device)
    dense = slimming.loaded_whole(job.source, job.device, job.stream, fits)
    removal = before_rounding(removal) if job.has_chain else removal
    return slimming.Slimming(job.source, dense, removal, job.solver, job.is_gguf)


def _for_smaller(job: Job, smaller: Source) -> Job:
    """What is left to do once parts are removed."""
    return replace(job, source=smaller, stream=False, solver=job.solver if job.has_chain else None)


def _notes(job: Job, model: Any, planned: Leaves) -> tuple[summary.Notes, summary.Notes]:
    return summary.weight_notes(model, planned, job.reasons) if job.recipe.has_links else ({}, {})


def _rehearsed(job: Job, probe: Tensor, resumes: bool) -> tuple[Any, Transform, Leaves]:
    """The model, its chain, and leaves like those that it will give. A streamed model has no weights."""
    source, stream = job.source, job.stream
    if stream is None:
        stream = resumes or not machine.fits(_COPIES * source.size, job.device)

    def built(model: Any) -> Transform:
        return job.recipe.build(
            model, 1, optimizer=False, teacher=False, example=probe.to(job.device), slimmed=True
        )

    def planned(model: Any, tx: Transform) -> Leaves:
        load = evaluation.dense_runner(source, model, job.device).load
        data = Calibration(model, [((probe,), {})], load, job.device)
        return planned_leaves(tx.links, data, job.solver)

    if stream:
        try:
            if job.solver is not None:
                require_streaming_solver(job.solver)
            return source.empty, (tx := built(source.empty)), planned(source.empty, tx)
        except NotStreamable as refusal:
            if job.stream:
                fix = str(refusal).replace("use sf.oneshot in memory", "leave --stream out")
                raise ValueError(fix) from None
            with logging_every_stage():
                print_line(f"The model may not fit in memory, but {str(refusal).split('. ')[0]}")
    tx = built(model := source.load(job.device))
    with contextlib.suppress(NotStreamable):
        return model, tx, planned(model, tx)
    return model, tx, by_own_name(model, _solved(model, tx, [probe], nearest()))


def _with_chosen_types(
    job: Job, gguf: GgufOutput, model: Any, calibration: Blend, work: Path | None
) -> Transform:
    data = evaluation.dense_calibration(job.source, model, job.device).holding(calibration)
    return gguf.chosen_recipe(data, job.solves, work).build(model)


def _in_memory(job: Job, model: Any, tx: Transform, calibration: Blend) -> Table:
    small = _solved(model, tx, calibration, job.solver)
    if job.gguf:
        return job.gguf.write(model, by_own_name(model, small), job.out, job.overwrite, job.inputs)
    return write_folder(
        model,
        by_own_name(model, small),
        job.out,
        tokenizer=job.source.tokenizer,
        kv_cache=job.kv_cache,
        batches=calibration,
        overwrite=job.overwrite,
        recipe=job.recipe.to_yaml(),
    )


def _solved(model: Any, tx: Transform, batches: Iterable[Any], solver: Any) -> trees.Tree:
    params = dict(model.named_parameters())
    return finalize(tx, *oneshot(tx, params, model=model, batches=batches, solver=solver))


def _streamed(job: Job, tx: Transform, calibration: Blend, blocks: Path, runs: bool) -> Table:
    source, device = job.source, job.device
    options: dict[str, Any] = {"batches": calibration, "solver": job.solver, "device": device}
    oneshot_checkpoint(tx, source.empty, source.folder, blocks, **options)
    leaves, free = BlockFiles(blocks), free_bytes(torch.device("cpu"))
    if job.gguf:
        return job.gguf.write(source.empty, leaves, job.out, job.overwrite, job.inputs)
    return write_folder(
        source.empty,
        leaves,
        job.out,
        tokenizer=source.tokenizer,
        source=source.folder,
        max_shard_size=max(1, min(_LARGEST_SHARD, free // _SHARDS_IN_MEMORY)),
        kv_cache=job.kv_cache,
        batches=calibration,
        runner=evaluation.runner_on(source.empty, leaves, device) if runs else None,
        overwrite=job.overwrite,
    )


def _given_text(job: Job, length: int) -> Windows | None:
    if not job.documents:
        return None
    return windows.split_windows(_windows(job, length), job.samples, length, "--data")


def _spare_text(job: Job, text: Windows | None, length: int) -> list[Tensor]:
    """The user's windows that are for neither calibration nor the test, if there is a recovery."""
    if not (text and job.recipe.removal and job.recipe.removal.recover):
        return []
    used = {window.numpy().tobytes() for window in (*text[0], *text[1])}
    return [window for window in _windows(job, length) if window.numpy().tobytes() not in used]


def _windows(job: Job, length: int) -> list[Tensor]:
    return windows.windows_of(job.source.tokenizer, job.documents, length, 2 * job.samples)


def _blend(
    job: Job, model: Any, text: Windows | None, length: int, work: Path | None
) -> tuple[Blend, list[Tensor]]:
    """What to calibrate on, and held-out text of its kind.

    What the model writes is kept in `work`, as a resumed run needs the very same tokens.
    """
    given, tests = text or (None, [])
    data = evaluation.dense_calibration(job.source, model, job.device).holding(given)
    tokenizer = job.source.tokenizer
    if work is not None and (work / "text.safetensors").is_file():
        own, own_tests = load(work / "text.safetensors")
    elif text:
        generates = (job.solver or refit()).generates
        own, own_tests = blended(data, generates, _SEED, tokenizer).blend.own, []
    else:
        few = evaluation.own_test_windows(job.samples)
        tokens = length * (few + (job.samples if job.solves else few))
        rows = torch.cat(own_text(data, tokens, _SEED, tokenizer, length))
        held = math.ceil(few * length / rows.shape[1])
        own, own_tests = list(rows[held:].split(max(1, length // rows.shape[1]))), [rows[:held]]
    if work is not None and own:
        save(work / "text.safetensors", [own, own_tests])
    return Blend(data.given, own), tests or own_tests


def _probe_tokens(source: Source, length: int) -> Tensor:
    texts = [sample_text(source.tokenizer)] * _PROBE
    return windows.windows_of(source.tokenizer, texts, length, 1)[0][:, :_PROBE]


def _job_key(job: Job, text: Windows | None) -> str:
    """It differs between jobs that cannot go on from one another's work."""
    files = [*Checkpoint(job.source.folder).files, job.source.folder / "config.json"]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    tokens = text and [window.tolist() for window in text[0]]
    solver = job.solver and job.solver.name
    parts: list[Any] = [stamps, job.recipe.to_yaml(), solver, job.samples, job.length, tokens]
    parts += [job.gguf.choices] if job.gguf else []
    return f"{zlib.crc32(repr(parts).encode()):08x}"
