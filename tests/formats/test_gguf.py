from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.formats.entries import from_entry, to_entry
from sparsefn.formats.gguf import TYPES
from sparsefn.formats.gguf_blocks import as_gguf, from_blocks, gguf_type, to_blocks
from sparsefn.formats.packing import stored_bytes
from tests.contract.laws import through_a_file
from tests.devices import simulated

gguf = pytest.importorskip("gguf")

F = sf.formats
WITH_ZERO = ["Q3_K", "Q4_0", "Q5_0", "Q6_K", "Q8_0"]
WITHOUT_ZERO = [name for name in TYPES if name not in WITH_ZERO]
LAYOUTS = {
    "linear": (sf.Layout(), (6, 512)),
    "transposed": (sf.Layout(transposed=True), (512, 6)),
    "one block": (sf.Layout(transposed=True), (256, 1100)),
    "experts": (sf.Layout(stack=2, stack_axis=True), (2, 3, 512)),
    "transposed experts": (sf.Layout(True, 2, True), (2, 512, 3)),
}
every_type = pytest.mark.parametrize("name", TYPES)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rounded(weight, format, layout=None, **options):
    tx = sf.quantize(sf.Weights({"w": layout or sf.Layout()}), format, **options)
    return sf.finalize(tx, *sf.oneshot(tx, {"w": weight}))["w"]


def their_values(blocks, name):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))


def assert_same_bits(found, expected):
    assert torch.equal(
        found.contiguous().view(torch.int32), expected.contiguous().view(torch.int32)
    )


def assert_ships_as_it_is(leaf):
    theirs = their_values(to_blocks(leaf), leaf.format.name)
    assert_same_bits(leaf.dense(), theirs.mT if leaf.layout.transposed else theirs)


def random_blocks(name):
    """Any bytes at all, but for blocks whose float16s are not finite."""
    size, generator = TYPES[name].block_bytes, torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (200, size), dtype=torch.uint8, generator=generator)
    with np.errstate(invalid="ignore"):
        blocks = blocks[their_values(blocks, name).isfinite().all(1)]
    blocks[0] = 0
    return blocks[:120].view(2, 30, -1)


@every_type
def test_any_block_decodes_as_the_gguf_package_does_and_packs_to_the_same_bytes(name):
    blocks = random_blocks(name)
    leaf = from_blocks(blocks, name)
    assert_same_bits(leaf.dense(), their_values(blocks, name))
    assert torch.equal(to_blocks(leaf), blocks)
    assert torch.equal(to_blocks(through_a_file({"w": leaf})["w"]), blocks)
    turned = from_blocks(blocks, name, replace(leaf.layout, transposed=True))
    assert torch.equal(turned.dense(), leaf.dense().mT)
    assert torch.equal(to_blocks(turned), blocks)


@every_type
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_rounded_weight_ships_as_it_is_in_its_exact_size(name, kind):
    layout, shape = LAYOUTS[kind]
    weight = randn(*shape)
    leaf = rounded(weight, F.gguf(name), layout)
    assert_ships_as_it_is(leaf)
    assert (leaf.dense() - weight).norm() < 1.5 * 2.0**-leaf.format.bits * weight.norm()
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert stored_bytes(leaf) == weight.numel() // values * size == to_blocks(leaf).numel()
    assert leaf.format.bits_per_weight == 8 * size / values
    assert torch.equal(through_a_file({"w": leaf})["w"].dense(), leaf.dense())


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_rounding_beats_that_of_the_gguf_package(name):
    weight = randn(32, 256)
    blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[name])
    theirs = their_values(torch.from_numpy(blocks), name)
    ours = rounded(weight, F.gguf(name)).dense()
    assert (ours - weight).square().sum() < 0.92 * (theirs - weight).square().sum()


@every_type
@pytest.mark.parametrize("scales", [None, "min_max", "percentile"])
def test_zeros_constants_and_extreme_sizes_get_scales_that_float16_holds(name, scales):
    sizes = torch.tensor([0, 1e-30, 1e-5, 1e-3, 1, 1e4, 1e30, 1, 1, 1])[:, None]
    weight = randn(len(sizes), 256) * sizes
    weight[7], weight[8, 32:], weight[9, ::7] = 0.37, 0, 0
    leaf = rounded(weight, F.gguf(name), scales=scales and getattr(sf.scales, scales)())
    assert leaf.mask is None
    assert_ships_as_it_is(leaf)
    values = leaf.dense()
    assert values.isfinite().all()
    assert not values[0].any()
    assert not values[8, 32:].any()
    errors = (values - weight).norm(dim=1) / weight.norm(dim=1)
    assert errors[[3, 4, 5, 7, 8, 9]].max() < 2.8 * 2.0**-leaf.format.bits
    assert errors[2] < 0.6


@every_type
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_leaf_of_another_dtype_is_the_float32_value_cast_once(name, dtype):
    leaf = rounded(randn(4, 256).to(dtype), F.gguf(name))
    assert torch.equal(leaf.dense(), their_values(to_blocks(leaf), name).to(dtype))


@every_type
@pytest.mark.parametrize("solver", ["gptq", "refit"])
def test_solvers_beat_nearest_on_the_type_s_own_grid(name, solver):
    torch.manual_seed(0)
    model, x = nn.Linear(256, 8, bias=False), randn(2048, 64) @ randn(64, 256, seed=1)
    tx, params = sf.quantize(sf.weights(model), F.gguf(name)), sf.params(model)
    solver = getattr(sf.solvers, solver)()
    solved, state = sf.oneshot(tx, params, model=model, batches=[x], solver=solver)
    leaf = sf.finalize(tx, solved, state)["weight"]
    assert torch.equal(leaf.dense(), solved["weight"])
    assert_ships_as_it_is(leaf)
    plain = rounded(params["weight"], F.gguf(name))
    ours, nearest = ((x @ (one.dense() - params["weight"]).T).norm() for one in (leaf, plain))
    assert ours < 0.7 * nearest


@every_type
@pytest.mark.parametrize("scales", [None, "min_max", "moving_average", "learned"])
def test_training_lowers_the_loss_and_ships_what_it_ran(name, scales):
    scales = scales and getattr(sf.scales, scales)()
    tx = sf.chain(sf.adamw(0.03), sf.quantize("w", F.gguf(name), scales=scales))
    params, wanted = {"w": randn(2, 256)}, randn(2, 256, seed=1)
    step = sf.make_step(lambda view, _: (view["w"] - wanted).square().mean(), tx, compile=False)
    state, losses = tx.init(params), []
    for _ in range(10):
        params, state, loss = step(params, state, None)
        losses.append(float(loss))
    assert losses[-1] < 0.85 * losses[0]
    leaf = sf.finalize(tx, params, state)["w"]
    assert torch.equal(leaf.dense(), tx.view(params, state)["w"])
    assert_ships_as_it_is(leaf)


@every_type
def test_scales_and_offsets_get_gradients_through_snap_and_decode(name):
    leaf = rounded(randn(2, 256), F.gguf(name))
    format, grid = leaf.format, {k: x.clone().requires_grad_() for k, x in leaf.grid.items()}
    levels = format.from_codes(leaf.layout.tile(leaf.values, format.block))
    format.decode(levels, format.snap(grid), torch.float32).square().sum().backward()
    assert all(part.grad.any() for part in grid.values())


@pytest.mark.parametrize("name", WITH_ZERO)
def test_a_type_with_a_zero_level_keeps_a_pruned_leaf_s_zeros(name):
    tx = sf.chain(sf.prune("w", 0.5), sf.quantize("w", F.gguf(name)))
    leaf = through_a_file(sf.finalize(tx, *sf.oneshot(tx, {"w": randn(4, 256)})))["w"]
    assert not leaf.dense()[~leaf.mask].any()
    assert_ships_as_it_is(leaf)


@pytest.mark.parametrize("name", WITHOUT_ZERO)
def test_a_type_with_no_zero_level_refuses_a_pruned_leaf(name):
    model, refusal = nn.Linear(256, 4, bias=False), f"'weight' is pruned, and {name} has no level"
    tx = sf.chain(sf.prune("weight", 0.5), sf.quantize(sf.weights(model), F.gguf(name)))
    params = sf.params(model)
    with pytest.raises(ValueError, match=refusal):
        sf.oneshot(tx, params)
    with pytest.raises(ValueError, match=refusal):
        sf.oneshot(tx, params, model=model, batches=[randn(8, 256)])
    step = sf.make_step(lambda view: view["weight"].sum(), sf.chain(sf.sgd(0.1), tx), compile=False)
    with pytest.raises(ValueError, match=refusal):
        step(params, sf.chain(sf.sgd(0.1), tx).init(params))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (
            (4, 576),
            "'w' has rows of 576 inputs.* 256. Use one of IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0",
        ),
        ((4, 50), "No GGUF type fits"),
        ((4, 256, 3, 3), "'w' is a convolution"),
    ],
)
def test_a_weight_that_is_not_whole_blocks_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        rounded(randn(*shape), F.gguf("Q4_K"))


@pytest.mark.parametrize("solver", ["refit", "sparsegpt", "wanda"])
def test_solvers_prune_and_round_together(solver):
    model = nn.Linear(256, 4, bias=False)
    weights = sf.weights(model)
    pruner = sf.prune(weights, 0.5, pattern=sf.patterns.n_of_m(2, 4))
    tx, solver = (
        sf.chain(pruner, sf.quantize(weights, F.gguf("Q3_K"))),
        getattr(sf.solvers, solver)(),
    )
    solved = sf.oneshot(tx, sf.params(model), model=model, batches=[randn(64, 256)], solver=solver)
    leaf = sf.finalize(tx, *solved)["weight"]
    assert ((leaf.dense().view(-1, 4) == 0).sum(1) >= 2).all()
    assert_ships_as_it_is(leaf)


def test_a_solver_s_scales_must_be_ones_that_the_type_holds():
    def solve(weight, statistics, goal):
        grid = {"scale": goal.fit(weight, None)["scale"] * 1.0001}
        return sf.solvers.Solution(goal.format.round(weight, goal.spread(grid)), None, grid)

    model, solver = nn.Linear(32, 4), sf.solvers.Solver("mine", solve)
    tx = sf.quantize(sf.weights(model), F.gguf("Q4_0"))
    with pytest.raises(ValueError, match="scales that Q4_0 cannot hold"):
        sf.oneshot(tx, sf.params(model), model=model, batches=[randn(8, 32)], solver=solver)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_a_compiled_step_rounds_as_an_eager_one_and_passes_the_gradient_straight(name):
    tx, params = sf.chain(sf.sgd(1.0), sf.quantize("w", F.gguf(name))), {"w": randn(8, 256)}
    state = tx.init(params)
    view = tx.view(params, state)["w"]
    expected = params["w"] - view
    step = sf.make_step(lambda view: view["w"].square().sum() / 2, tx)
    after, _, _ = step(params, state)
    # Sums in another order may tip a scale over to the next float16.
    assert torch.isclose(after["w"], expected, atol=1e-5).float().mean() > 0.95


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_solving_assumes_no_cpu(name):
    model, x = nn.Linear(256, 4, bias=False), randn(64, 256)
    tx = sf.quantize(sf.weights(model), F.gguf(name))
    with simulated.simulating() as device:
        model.weight = nn.Parameter(model.weight.detach().to(device))
        solved = sf.oneshot(tx, sf.params(model), model=model, batches=[x.to(device)])
        leaf = sf.finalize(tx, *solved)["weight"].moved("cpu")
    assert_ships_as_it_is(leaf)


def test_a_file_whose_entry_does_not_fit_its_type_is_refused():
    for change in {"group": 32}, {"outputs": 2}, {"bits": 5}:
        entry = to_entry(F.gguf("Q4_K"), "w", ()) | change
        with pytest.raises(ValueError, match="there is no format"):
            from_entry(entry)


def test_a_recipe_names_a_type():
    recipe = sf.recipes.load("{sparsefn: 1, chain: [quantize: {format: {gguf: {name: Q5_K}}}]}")
    model = nn.Linear(256, 4)
    tx = recipe.build(model, optimizer=False)
    assert sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))["weight"].format == F.gguf("Q5_K")
    assert F.gguf("Q5_K").recipe_call() == ("gguf", {"name": "Q5_K"})


def test_activations_take_the_types_with_one_level_of_scales():
    x = randn(3, 64)
    blocks = gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0)
    found = sf.Activation(format=F.gguf("Q8_0"), dynamic=(-1,))(x)
    assert (found == their_values(torch.from_numpy(blocks), "Q8_0")).float().mean() > 0.97
    with pytest.raises(ValueError, match="Q4_K is for weights"):
        sf.Activation(format=F.gguf("Q4_K"), dynamic=(-1,))(randn(3, 256))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ4_XS"])
@pytest.mark.parametrize("target", ["module", pytest.param("onnx", marks=pytest.mark.slow)])
def test_other_exports_run_an_embedding_and_a_layer(name, target, tmp_path):
    model, ids = (
        nn.Sequential(nn.Embedding(9, 512), nn.Linear(512, 8)).eval(),
        torch.arange(9)[None],
    )
    tx = sf.quantize(sf.weights(model, include=["0.weight", "1.weight"]), F.gguf(name))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    if target == "module":
        found = sf.export.module(model, small)(ids)
    else:
        runtime = pytest.importorskip("onnxruntime")
        sf.export.onnx(model, small, ids, tmp_path / "m.onnx", input_names=["ids"])
        session = runtime.InferenceSession(tmp_path / "m.onnx")
        found = torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])
    expected = torch.func.functional_call(model, sf.dense(small), ids)
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_an_unknown_name_is_refused_with_those_that_are_known():
    with pytest.raises(ValueError, match=r"'Q4_K_M' names a mix of types.*Q4_K"):
        F.gguf("Q4_K_M")
    with pytest.raises(ValueError, match="not among the GGUF types"):
        F.gguf("Q7")


@pytest.mark.parametrize(
    ("format", "name"),
    [
        (F.integer(3, group=64), "Q4_0"),
        (F.integer(5, block=(2, 32)), "Q5_0"),
        (F.integer(8), "Q8_0"),
        (F.ternary(block="tensor"), "Q4_0"),
        (F.integer(4, symmetric=False, group=128), "Q4_1"),
        (F.integer(7, symmetric=False), "Q8_0"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.parametrize("kind", ["linear", "transposed experts"])
def test_integers_keep_their_codes_in_a_type_that_holds_them(format, name, kind):
    layout, shape = LAYOUTS[kind]
    leaf = rounded(randn(*shape), format, layout)
    converted = as_gguf(leaf)
    assert converted.format == gguf_type(format) == F.gguf(name)
    assert_ships_as_it_is(converted)
    assert (converted.dense() - leaf.dense()).norm() < 2e-3 * leaf.dense().norm()


def test_other_formats_are_no_gguf_type():
    others = F.nf4(), F.fp8(), F.integer(4, group=16), F.integer(8, symmetric=False), F.integer(1)
    assert not any(map(gguf_type, others))
