"""Codebooks, subclasses of them, and the narrowest and the widest integers, from end to end."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.func import functional_call

import sparsefn as sf
from sparsefn.formats.packing import stored_bytes
from tests.contract.laws import through_a_file
from tests.export.cases import compressed, error, mlp, reference
from tests.formats.test_formats import FORMATS, shipped
from tests.support import assert_near, assert_same

F = sf.formats
ODD = [-7, -5, -3, -1, 1, 3, 5, 7]


@dataclass(frozen=True)
class Clipped(F.Codebook):
    share: float = 0.8

    def span(self, values, axes):
        size = self.share * values.abs().amax(axes, keepdim=True)
        return -size, size

    def round_scale(self, scale):
        return scale.log2().round().exp2()


class Upward(F.Codebook):
    def nearest(self, scaled):
        return scaled.ceil()


WITHOUT_ZERO = [F.integer(1), F.codebook(ODD, 8, symmetric=False), Clipped(ODD, group=16)]
NEW = [*WITHOUT_ZERO, F.codebook([-4, -2, -1, 0, 1, 2, 4]), F.integer(16, symmetric=False)]
each_new = pytest.mark.parametrize("format", NEW, ids=lambda format: format.name)
each_without_zero = pytest.mark.parametrize("format", WITHOUT_ZERO, ids=lambda format: format.name)


def test_a_codebook_takes_the_nearest_level_under_the_least_scale_that_clips_nothing():
    levels, w = torch.tensor([0.5, -1, 3, 0.1, -0.2]), torch.randn(6, 32)
    blocks = w.view(-1, 8)
    scales = (blocks.amax(1, True) / 3).maximum(-blocks.amin(1, True))
    expected = levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales
    assert_near(shipped(w, F.codebook(levels, group=8)).dense(), expected.view_as(w))


def test_an_offset_puts_the_outer_levels_on_the_extremes():
    w = torch.tensor([[10.0, 10.9, 13.2, 14.0], [3e-20] * 4])
    found = shipped(w, F.codebook([-1, 0, 2, 3], symmetric=False)).dense()
    assert_near(found[0], torch.tensor([10.0, 11, 13, 14]))
    assert_near(found[1] * 1e20, w[1] * 1e20)


def test_two_levels_come_near_the_best_that_one_bit_can_do():
    w = torch.randn(4, 64)
    least = (w - w.sign() * w.abs().mean(1, True)).norm()
    assert (shipped(w, F.codebook([-1, 1])).dense() - w).norm() < 1.01 * least


def test_formats_are_values_and_different_tables_have_different_names():
    assert len({F.codebook(ODD), F.codebook(ODD[::-1]), F.codebook(torch.tensor(ODD))}) == 1
    different = [F.codebook(ODD), F.codebook([*ODD[1:], 9]), F.codebook(ODD, symmetric=False)]
    assert len({format.name for format in different}) == 3
    assert Clipped(ODD) != Clipped(ODD, share=0.5)


def test_one_bit_is_the_sign_times_the_mean_magnitude_of_the_kept_weights():
    w = torch.randn(5, 30)
    leaf = shipped(w, F.integer(1, group=20), sf.prune("*", 0.4))
    for found, kept in zip(leaf.dense().split(20, 1), (w * leaf.mask).split(20, 1), strict=True):
        assert_near(found, kept.sign() * kept.abs().sum(1, True) / kept.count_nonzero(1)[:, None])


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(1, 17))
def test_every_width_keeps_both_its_outer_codes_through_a_file(bits, symmetric):
    tx, w = sf.quantize("*", F.integer(bits, symmetric=symmetric)), torch.randn(3, 37)
    leaf = sf.finalize(tx, 3 * w, sf.oneshot(tx, w)[1])
    half = 2 ** (bits - 1)
    ends = (0, 2 * half - 1) if not symmetric else (-half, max(1, half - 1))
    loaded = through_a_file(leaf)
    assert (int(loaded.values.min()), int(loaded.values.max())) == ends
    assert_same((loaded.values, loaded.grid), (leaf.values, leaf.grid))


def test_sixteen_bits_round_as_torch_does():
    w = torch.randn(1, 500)
    expected = torch.fake_quantize_per_tensor_affine(w, w.abs().max() / 32767, 0, -32768, 32767)
    assert (shipped(w, F.integer(16)).dense() - expected).abs().mean() < 1e-6


def test_a_stray_zero_does_not_double_a_one_bit_file(tmp_path):
    w = torch.randn(64, 4096)
    w[3, 5] = 0
    leaf = shipped(w, F.integer(1))
    sf.save(tmp_path / "w", leaf)
    assert 0 < (tmp_path / "w").stat().st_size - stored_bytes(leaf) < 1000
    assert stored_bytes(leaf) * 8 < 1.01 * w.numel()
    assert_same(sf.load(tmp_path / "w").dense().sign(), w.sign())


@each_new
@pytest.mark.parametrize("solver", ["refit", "gptq", "sparsegpt", "wanda", "awq"])
def test_every_solver_keeps_the_mask_and_ships_its_view(format, solver):
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32))
    weights, x = sf.weights(model), torch.randn(200, 16) @ torch.randn(16, 16)
    tx = sf.chain(sf.prune(weights, 0.5), sf.quantize(weights, format))
    chosen = getattr(sf.solvers, solver)()
    params, state = sf.oneshot(tx, sf.params(model), model=model, batches=[x], solver=chosen)
    small = through_a_file(sf.finalize(tx, params, state))
    assert_same(sf.dense(small), tx.view(params, state))
    assert (sf.dense(small)["1.weight"] == 0).sum() >= 256


@each_new
@pytest.mark.parametrize("solver", [sf.solvers.refit(), sf.solvers.gptq()], ids=["refit", "gptq"])
def test_error_feedback_beats_rounding_to_the_nearest_level(format, solver):
    model, x = nn.Linear(64, 32), torch.randn(1000, 64) @ torch.randn(64, 64)
    tx = sf.quantize(sf.weights(model), format)
    solved = sf.oneshot(tx, sf.params(model), model=model, batches=[x], solver=solver)
    errors = [
        error(reference(model, small, x), model(x).detach())
        for small in (sf.finalize(tx, *solved), compressed(model, tx))
    ]
    assert errors[0] < errors[1]


@each_new
@pytest.mark.parametrize("scales", [None, sf.scales.learned(), sf.scales.moving_average()])
def test_training_lowers_the_loss_and_a_file_runs_as_the_model_trained(format, scales):
    model, x = nn.Linear(16, 4), torch.randn(64, 16)
    weights, target = sf.weights(model), x[:, :4]

    def loss_fn(params):
        return (functional_call(model, params, (x,)) - target).square().mean()

    quantizer = sf.quantize(weights, format, activations=Clipped(ODD, None), scales=scales)
    tx = sf.chain(sf.adam(0.03), sf.prune(weights, 0.25), quantizer)
    params, step = sf.params(model), sf.make_step(loss_fn, tx, compile=False)
    state, losses = tx.init(params), []
    for _ in range(12):
        params, state, loss = step(params, state)
        losses.append(loss)
    small = through_a_file(sf.finalize(tx, params, state))
    assert losses[-1] < losses[1]
    assert (small["weight"].dense() == 0).sum() >= 16
    assert_near(sf.apply(loss_fn, small)(), step(params, state)[2])


@each_without_zero
def test_a_sparse_activation_stays_sparse(format):
    x = torch.randn(4, 32)
    static = sf.Activation(None, torch.tensor(0.5), format, format.cover(x.min(), x.max()))
    dynamic = sf.Activation(None, torch.tensor(0.5), format, dynamic=(-1,))
    assert_same([static(x) == 0, dynamic(x) == 0], [x.abs() <= 0.5] * 2)


@each_new
def test_the_view_runs_under_vmap_and_in_one_graph(format):
    tx, ws = sf.quantize("*", format), torch.randn(3, 4, 32).relu()
    state = tx.init(ws[0])
    expected = torch.stack([tx.view(w, state) for w in ws])
    assert_near(torch.vmap(lambda w: tx.view(w, state))(ws), expected)
    torch.compiler.reset()
    assert_near(torch.compile(tx.view, fullgraph=True, backend="eager")(ws[0], state), expected[0])


def test_a_rounding_of_ones_own_is_kept_by_a_file():
    leaf = shipped(torch.tensor([[2.0, 0.1, -1.9]]), Upward(range(-2, 3)))
    assert through_a_file(leaf).dense().tolist() == [[2, 1, -1]]


def test_rounding_to_a_number_outside_the_table_is_refused():
    with pytest.raises(ValueError, match="not in its table"):
        shipped(torch.tensor([[7.0, 1.5]]), Upward(ODD))


@pytest.mark.parametrize(
    ("format", "method"), [(Upward(range(-8, 8), None), "nearest"), (Clipped(ODD, group=8), "span")]
)
def test_a_file_refuses_activations_that_would_need_the_users_code(format, method):
    model, x = mlp()
    small = compressed(model, sf.quantize_activations(sf.weights(model), format), x)
    with pytest.raises(ValueError, match=rf"'0.weight:input' would need \w+\.{method}"):
        through_a_file(small)


def test_a_subclass_takes_the_levels_and_the_group_as_codebook_does():
    assert (F.Codebook(ODD), F.Codebook(ODD, 8)) == (F.codebook(ODD), F.codebook(ODD, 8))
    assert (Clipped(ODD, 8).group, Clipped(ODD, 8).share) == (8, 0.8)


@pytest.mark.parametrize("make", [F.codebook, Upward])
@pytest.mark.parametrize("levels", [[1, 3, 9], range(4), [-2, -1, 0]], ids=str)
def test_levels_of_one_sign_are_refused_unless_an_offset_moves_them(make, levels):
    with pytest.raises(ValueError, match=r"other sign.*symmetric=False"):
        make(levels)
    w = torch.tensor([[-5.0, 3.0]])
    assert_near(shipped(w, F.codebook(levels, symmetric=False)).dense(), w)


@pytest.mark.parametrize(
    "span",
    [
        lambda values, axes: (values.amin(axes), values.amax(axes)),
        lambda values, axes: values.abs().amax(axes, keepdim=True),
        lambda values, axes: (-1.0, 1.0),
    ],
)
def test_a_span_of_the_wrong_form_is_told_the_right_one(span):
    format, w = type("Mine", (F.Codebook,), {"span": staticmethod(span)})(ODD), torch.randn(2, 8)
    with pytest.raises(ValueError, match=r"Mine.span must return \(low, high\).*keepdim"):
        shipped(w, format)
    with pytest.raises(ValueError, match=r"Mine.span must return"):
        sf.Activation(format=format, dynamic=(-1,))(w)
    scales = sf.scales.Scales(lambda sample, format: span(sample.values, sample.axes))
    with pytest.raises(ValueError, match=r"Scales.span must return"):
        sf.quantize("*", F.integer(4), scales=scales).init(w)


def test_a_recipe_names_a_codebook():
    format = {"codebook": {"levels": [-1, 0.5, 1], "group": 8}}
    recipe = sf.recipes.load({"sparsefn": 1, "chain": [{"quantize": {"format": format}}]})
    model, _ = mlp()
    small = compressed(model, recipe.build(model))
    assert small["0.weight"].format == F.codebook([-1, 0.5, 1], 8)


@pytest.mark.parametrize("format", [*FORMATS, F.codebook(ODD, None)], ids=str)
def test_a_format_tells_the_call_that_makes_it(format):
    function, arguments = format.recipe_call()
    given = {key: value for key, value in arguments.items() if value is not None}
    assert getattr(F, function)(**given) == format


def exportable(format, activations=None):
    model, x = mlp()
    weights = sf.weights(model)
    tx = sf.chain(sf.prune(weights, 0.3), sf.quantize(weights, format, activations=activations))
    return model, compressed(model, tx, x), x


@each_new
@pytest.mark.parametrize("inputs", [None, F.integer(1), F.integer(16)], ids=str)
def test_an_exported_module_computes_what_was_shipped(format, inputs):
    model, small, x = exportable(format, inputs)
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 0.02


@each_without_zero
def test_an_exported_embedding_keeps_its_zeros(format):
    model = nn.Sequential(nn.Embedding(10, 32))
    small = compressed(model, sf.chain(sf.prune("*", 0.5), sf.quantize("*", format)))
    assert_same(sf.export.module(model, small)(torch.arange(10)).data, small["0.weight"].dense())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "inputs"),
    [*((format, None) for format in NEW), (F.integer(1), F.integer(1)), (F.integer(8), NEW[-1])],
    ids=str,
)
def test_onnx_runtime_computes_what_was_shipped(format, inputs, tmp_path):
    from tests.export.test_onnx import run

    model, small, x = exportable(format, inputs)
    sf.export.onnx(model, small, x, tmp_path / "m.onnx")
    assert error(run(tmp_path / "m.onnx", x), reference(model, small, x)) < 0.02


class TwoLevels(F.Codebook):
    """As in GGUF's Q4_K: each 8 blocks share a float, of which their scales are 6-bit multiples."""

    @property
    def grid_keys(self):
        return "scale", "offset", "unit"

    @property
    def uncoupled(self):
        return F.Codebook(self.table, symmetric=False)

    def cover(self, low, high):
        grid = self.uncoupled.cover(low, high)
        unit = grid["scale"].unflatten(3, (-1, 8)).amax(4).repeat_interleave(8, 3) / 63
        return {**grid, "scale": (grid["scale"] / unit).ceil() * unit, "unit": unit}


def test_a_format_may_have_a_second_level_of_scales():
    model, x = nn.Linear(256, 4), torch.randn(300, 256)
    tx = sf.quantize(sf.weights(model), TwoLevels(range(16), symmetric=False, group=32))
    leaf = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))["weight"]
    multiples = leaf.grid["scale"] / leaf.grid["unit"]
    assert_near(multiples, multiples.round())
    assert error(leaf.dense(), model.weight.detach()) < 0.1
