import dataclasses
import functools
import os

import pytest
import safetensors.torch
import torch

import sparsefn as sf
from tests.architectures import MODELS, tiny
from tests.support import INT4, INT8, assert_same


def prepared(name, folder):
    model, make_batch, forward = tiny(name)
    model.save_pretrained(folder / "dense", max_shard_size="8KB")
    with sf.without_weights():
        empty = MODELS[name]()[0]
    weights = sf.weights(empty)
    tx = sf.chain(
        sf.prune(weights, 0.5, budget=sf.budgets.erk()),
        sf.quantize(weights, INT4, activations=INT8, dynamic="token"),
    )
    return model, empty, tx, [make_batch(8), make_batch(3)], forward


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "t5", "resnet"])
def test_streaming_gives_what_memory_does(name, calibrated, tmp_path):
    model, empty, tx, batches, forward = prepared(name, tmp_path)
    data = {"model": model, "batches": batches} if calibrated else {}
    expected = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data), buffers=sf.buffers(model))
    sf.oneshot_checkpoint(
        tx, empty, tmp_path / "dense", tmp_path / "small", batches=data.get("batches")
    )
    small = sf.load(tmp_path / "small")
    assert all(leaf.is_meta for leaf in empty.parameters())
    assert_same(sf.dense(small), sf.dense(expected))
    assert_same(sf.apply(forward, small)(batches[0]), sf.apply(forward, expected)(batches[0]))


@pytest.mark.parametrize("at", ["inputs", ("inputs", "attention")])
def test_static_activations_are_calibrated_as_in_memory(at, tmp_path):
    model, empty, _, batches, forward = prepared("llama", tmp_path)
    weights = sf.weights(empty)
    tx = sf.chain(sf.quantize(weights, INT4), sf.quantize_activations(weights, INT8, at=at))
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    sf.oneshot_checkpoint(tx, empty, tmp_path / "dense", tmp_path / "small", batches=batches)
    small, expected = sf.load(tmp_path / "small"), sf.finalize(tx, *result)
    assert small["model.layers.0.mlp.up_proj.weight"].activations["input"].grid
    assert_same(sf.apply(forward, small)(batches[0]), sf.apply(forward, expected)(batches[0]))


def test_a_run_that_began_without_equalizing_goes_on_without(tmp_path):
    _, empty, tx, batches, _ = prepared("llama", tmp_path)

    def run(solver):
        sf.oneshot_checkpoint(
            tx, empty, tmp_path / "dense", tmp_path / "small", batches=batches, solver=solver
        )
        return sf.dense(sf.load(tmp_path / "small"))

    whole = run(dataclasses.replace(sf.solvers.refit(), equalizes=False))
    max((tmp_path / "small").glob("shard-*")).unlink()
    assert_same(run(None), whole)


def test_an_interrupted_run_goes_on_from_its_last_block(tmp_path):
    _, empty, tx, batches, _ = prepared("llama", tmp_path)
    solved, stop = [], 10

    def solve(weight, statistics, goal):
        if len(solved) == stop:
            raise KeyboardInterrupt
        solved.append(goal.name)
        return sf.solvers.refit().solve(weight, statistics, goal)

    def run(folder, batches=batches):
        solver = dataclasses.replace(sf.solvers.refit(), solve=solve)
        sf.oneshot_checkpoint(
            tx, empty, tmp_path / "dense", tmp_path / folder, batches=batches, solver=solver
        )
        return sf.dense(sf.load(tmp_path / folder))

    with pytest.raises(KeyboardInterrupt):
        run("small")
    with pytest.raises(IsADirectoryError, match="interrupted"):
        sf.load(tmp_path / "small")
    solved, stop = [], None
    with pytest.raises(ValueError, match="another checkpoint, chain, solver or batches"):
        run("small", batches[:1])
    resumed = run("small")
    assert len(solved) == 7
    assert all(".layers.1." in name for name in solved)
    assert_same(resumed, run("whole"))
    (tmp_path / "small" / "shard-00002.safetensors").unlink()
    assert_same(run("small"), resumed)


def test_what_cannot_be_streamed_is_refused_before_anything_is_written(tmp_path):
    _, empty, tx, batches, _ = prepared("llama", tmp_path)
    weights, paths = sf.weights(empty), (tmp_path / "dense", tmp_path / "small")
    for chain, data in (
        (sf.prune(weights, 0.5, budget=sf.budgets.global_threshold()), batches),
        (sf.quantize(weights, INT8, activations=INT8), None),
    ):
        with pytest.raises(ValueError, match="cannot be streamed"):
            sf.oneshot_checkpoint(chain, empty, *paths, batches=data)
    with pytest.raises(ValueError, match="does not fit this Linear"):
        sf.oneshot_checkpoint(tx, torch.nn.Linear(2, 2), *paths)
    with pytest.raises(ValueError, match="holds other files"):
        sf.oneshot_checkpoint(tx, empty, paths[0], paths[0])
    next(paths[0].glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(ValueError, match="truncated"):
        sf.oneshot_checkpoint(tx, empty, *paths)
    assert not paths[1].exists()


@pytest.fixture
def stored(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    safetensors.torch.save_model(model, tmp_path / "dense.safetensors")
    return model, tmp_path / "dense.safetensors"


def only_masking(weight, statistics, goal):
    mask = goal.select(weight)
    return sf.solvers.Solution(weight * mask, mask)


@pytest.mark.parametrize(
    "solver", [sf.solvers.gptq(), sf.solvers.Solver("masks", only_masking, chooses_masks=True)]
)
def test_a_solver_that_does_half_the_work_streams_all_of_it(stored, solver, tmp_path):
    (model, source), batches = stored, [torch.randn(32, 16)]
    tx = sf.chain(sf.prune("*", 0.5), sf.quantize("*", INT4))
    sf.oneshot_checkpoint(tx, model, source, tmp_path / "small", batches=batches, solver=solver)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    assert_same(sf.dense(sf.load(tmp_path / "small")), sf.dense(sf.finalize(tx, *result)))


def test_no_link_is_passed_over_in_streaming(stored, tmp_path):
    model, source = stored
    for tx in (
        sf.skip_layers(model, "2"),
        sf.keep_zeros("*"),
        sf.threshold_activations("*", 0.1),
        sf.chain(sf.prune("*", 0.25), sf.prune("*", 0.5)),
    ):
        with pytest.raises(ValueError, match="cannot be streamed"):
            sf.oneshot_checkpoint(tx, model, source, tmp_path / "small")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_leaf_that_is_only_copied_must_be_finite_too(value, stored, tmp_path):
    model, source = stored
    model[2].bias.data[0] = value
    safetensors.torch.save_model(model, source)
    with pytest.raises(ValueError, match=r"'2\.bias' holds NaN or infinity"):
        sf.oneshot_checkpoint(sf.prune("0.weight", 0.5), model, source, tmp_path / "small")


def test_a_destination_that_is_not_ours_is_refused_before_any_batch_is_run(stored, tmp_path):
    model, source = stored
    sf.save(tmp_path / "run" / "run.safetensors", torch.ones(3))
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    model.register_forward_pre_hook(lambda *_: pytest.fail("the work has begun"))
    for place in ("", "run", "notes.txt", "dense.safetensors", "notes.txt/small"):
        with pytest.raises((ValueError, OSError), match=r"other files|is a file|could not write"):
            sf.oneshot_checkpoint(
                sf.prune("*", 0.5), model, source, tmp_path / place, batches=[torch.ones(2, 16)]
            )
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


GROUPED = sf.formats.integer(4, group=8)
# Each call with the number that 0.1.0 stored for it, and today's for its chain and its solver.
# Users' folders hold these numbers. If one changes, their runs no longer go on.
PINNED = {
    "prune": (sf.prune("weight", 0.5), None, 2596698265, 200432023, 3573315524),
    "blocks": (
        sf.prune("weight", 0.5, pattern=sf.patterns.block(4, 1)),
        sf.solvers.wanda(),
        3585845788,
        760936509,
        173807369,
    ),
    "2:4": (
        sf.chain(
            sf.prune("weight", 0.5, pattern=sf.patterns.n_of_m(2, 4)),
            sf.quantize("weight", GROUPED),
        ),
        sf.solvers.sparsegpt(),
        255707506,
        3989009033,
        3108832078,
    ),
    "w8a8": (
        sf.quantize("weight", INT8, activations=INT8, dynamic="token"),
        sf.solvers.gptq(),
        1416920401,
        3992750051,
        3524669268,
    ),
    "percentile": (
        sf.quantize("weight", sf.formats.nvfp4(), scales=sf.scales.percentile()),
        sf.solvers.refit("fast"),
        3747279627,
        2354194396,
        3282660632,
    ),
    "least squares": (
        sf.quantize("weight", sf.formats.fp8(), scales=sf.scales.least_squares()),
        sf.solvers.nearest(),
        1998764866,
        2095979878,
        2307557469,
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_run_of_the_first_release_goes_on_and_the_checksums_never_change(name, tmp_path):
    tx, solver, first_release, chain_crc, solver_crc = PINNED[name]
    model, source, folder = torch.nn.Linear(16, 8), tmp_path / "dense.safetensors", tmp_path / "out"
    safetensors.torch.save_model(model, source)
    os.utime(source, (0, 0))
    sf.save(folder / "run.safetensors", first_release)
    sf.save(folder / "shard-00001.safetensors", {"bias": torch.full((8,), 7.0)})
    with pytest.raises(ValueError, match="the work of another"):
        sf.oneshot_checkpoint(tx, model, source, folder, batches=[-torch.eye(16)], solver=solver)
    sf.oneshot_checkpoint(tx, model, source, folder, batches=[torch.eye(16)], solver=solver)
    assert sf.load(folder)["bias"].tolist() == [7] * 8
    assert sf.load(folder / "run.safetensors") == {
        "checkpoint": 2505700353,
        "model": 3124427309,
        "chain": chain_crc,
        "solver": solver_crc,
        "batches": 705787710,
    }


def test_saving_the_model_does_not_make_it_another(tmp_path):
    model, empty, tx, _, _ = prepared("llama", tmp_path)
    assert model.config.architectures != empty.config.architectures
    for one in (model, empty):
        sf.oneshot_checkpoint(tx, one, tmp_path / "dense", tmp_path / "small")


def test_each_format_is_another_chain(stored, tmp_path):
    f, found = sf.formats, []
    formats = [INT4, GROUPED, f.integer(4, symmetric=False), f.integer(4, power_of_two=True)]
    formats += [f.fp8(), f.fp8("e5m2"), f.mxfp4(), f.nvfp4(), f.nf4(), f.ternary(), f.integer(2)]
    formats += [f.float16(), f.bfloat16(), f.codebook([-1, 0.2, 1]), f.codebook([-1, 0.6, 1])]
    for number, format in enumerate(formats):
        sf.oneshot_checkpoint(sf.quantize("0.weight", format), *stored, tmp_path / str(number))
        found.append(sf.load(tmp_path / str(number) / "run.safetensors")["chain"])
    assert len(set(found)) == len(formats)


def scaled(weight, statistics, goal, factor):
    return only_masking(weight * factor, statistics, goal)


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: ("mine", functools.partial(scaled, factor=factor)),
        lambda factor: (f"mine {factor}", lambda *given: scaled(*given, factor)),
    ],
    ids=["by its arguments", "by its name"],
)
def test_a_custom_solver_with_another_setting_is_another_solver(make, stored, tmp_path):
    def run(factor):
        solver = sf.solvers.Solver(*make(factor), chooses_masks=True)
        options = {"batches": [torch.eye(16)], "solver": solver}
        sf.oneshot_checkpoint(sf.prune("0.weight", 0.5), *stored, tmp_path / "out", **options)

    run(1)
    run(1)
    with pytest.raises(ValueError, match=r"\(changed: solver\)"):
        run(2)
