import math
from statistics import NormalDist

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefn as sf
from tests.contract.laws import through_a_file
from tests.support import assert_near, assert_same

F = sf.formats
FORMATS = [
    *(
        getattr(F, name)()
        for name in sf.available("formats")
        if name not in ("integer", "codebook", "gguf")
    ),
    F.fp8("e5m2", block="tensor"),
    F.fp8(block=(3, 16)),
    F.integer(3, block=(None, 5)),
    F.integer(5, symmetric=False, group=7),
    F.integer(4, power_of_two=True),
    F.integer(8, symmetric=False, power_of_two=True),
    F.integer(1, group=16),
    F.integer(11, symmetric=False, group=9),
    F.integer(16),
    F.codebook([-1, -0.3, 0, 0.2, 0.5, 2], block="tensor"),
    F.codebook([0, 1, 3, 7], 16, symmetric=False),
]
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def shipped(w, format, *links, **options):
    tx = sf.chain(*links, sf.quantize("*", format, **options))
    return sf.finalize(tx, *sf.oneshot(tx, w))


def nearest_e2m1(value):
    """By the MX specification: saturating, with ties to the even code."""
    code = min(range(8), key=lambda code: (abs(E2M1[code] - abs(value)), code % 2))
    return math.copysign(E2M1[code], value)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (F.fp8(), torch.float8_e4m3fn),
        (F.fp8("e5m2"), torch.float8_e5m2),
        (F.bfloat16(), torch.bfloat16),
        (F.float16(), torch.float16),
    ],
)
def test_floats_have_torchs_values_and_bits_at_every_level_tie_and_subnormal(format, dtype):
    values = (torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12).view(torch.float32)
    values = values[values.abs() <= torch.finfo(dtype).max]
    grid = {"scale": torch.ones(())} if format.grid_keys else {}
    levels = format.encode(values, grid)
    assert_same(levels, values.to(dtype).float())
    assert_same(format.to_codes(levels).view(torch.uint8), values.to(dtype).view(torch.uint8))
    assert format.encode(torch.tensor([math.inf]), grid) == torch.finfo(dtype).max


def test_mxfp4_follows_its_specification():
    w = torch.randn(4, 64) * torch.logspace(-6, 6, 4)[:, None]
    w[0, :8] = torch.tensor([7.9, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    expected = []
    for block in w.view(-1, 32).tolist():
        scale = 2.0 ** (math.floor(math.log2(max(map(abs, block)))) - 2)
        expected += [nearest_e2m1(value / scale) * scale for value in block]
    assert shipped(w, F.mxfp4()).dense().flatten().tolist() == expected


def test_nvfp4_has_an_8_bit_scale_for_each_16_under_one_float():
    w = torch.randn(4, 64) * torch.logspace(-2, 1, 4)[:, None]
    whole, blocks = w.abs().max() / (6 * 448), w.view(-1, 16)
    scales = (blocks.abs().amax(1, True) / 6 / whole).to(torch.float8_e4m3fn).float() * whole
    assert_near(
        shipped(w, F.nvfp4()).dense(), ((blocks / scales).apply_(nearest_e2m1) * scales).view_as(w)
    )


def test_nf4_rounds_to_the_normal_quantiles():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (
        [NormalDist().inv_cdf(0.5 + (edge - 0.5) * k / n) for k in range(1, n + 1)] for n in (8, 7)
    )
    levels = torch.tensor([*(-q for q in below), 0, *above]) / above[-1]
    blocks = torch.randn(16, 64)
    scales = blocks.abs().amax(1, True)
    expected = levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales
    assert_near(shipped(blocks.view(8, 128), F.nf4()).dense().view(16, 64), expected)


def test_ternary_weights_are_near_the_best_that_three_levels_can_do():
    w = torch.randn(1, 2000)
    leaf = shipped(w, F.ternary())
    sizes = w.abs().flatten().sort(descending=True).values
    least = w.square().sum() - (sizes.cumsum(0).square() / torch.arange(1, 2001)).max()
    assert leaf.values.unique().tolist() == [-1, 0, 1]
    assert least <= (leaf.dense() - w).square().sum() < 1.005 * least


@given(st.floats(1e-20, 1e20))
def test_a_power_of_two_scale_is_the_least_that_clips_nothing(size):
    w = torch.tensor([[size, -size / 3]])
    scale = float(shipped(w, F.integer(4, power_of_two=True)).grid["scale"])
    assert math.frexp(scale)[0] == 0.5
    assert scale / 2 < float(w.max() / 7) <= scale


@pytest.mark.parametrize(
    ("block", "scales"), [("tensor", 1), ((1, None), 6), ((None, 1), 10), ((4, 4), 6)]
)
def test_a_block_shares_one_scale(block, scales):
    w = torch.randn(6, 10)
    leaf = shipped(w, F.integer(8, block=block))
    rows, columns = (None, None) if block == "tensor" else block
    assert leaf.grid["scale"].numel() == scales
    assert_same(leaf.grid["scale"].flatten()[0], w[:rows, :columns].abs().max() / 127)


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_zeros_stay_zero_and_a_file_changes_nothing(format, dtype):
    w = (torch.randn(6, 70) + 1).to(dtype)
    w[2] = 0
    leaf = shipped(w, format, sf.prune("*", 0.5), scales=sf.scales.least_squares())
    loaded = through_a_file(leaf)
    assert not leaf.dense()[~leaf.mask].any()
    assert (leaf.dense() - w * leaf.mask).norm() < 0.5 * w.norm()
    assert_same((loaded.dense(), loaded.grid), (leaf.dense(), leaf.grid))
    assert loaded.format == format


@each_format
def test_all_zeros_give_zeros(format):
    assert_same(shipped(torch.zeros(4, 40), format).dense(), torch.zeros(4, 40))


@each_format
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_scaled_format_is_as_good_at_any_magnitude(format, size):
    w = torch.randn(8, 64)
    errors = [(shipped(w * k, format).dense() / k - w).norm() for k in (1, size)]
    assert errors[1] < 2.1 * errors[0] or format == F.float16()


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        (F.integer(1), 1),
        (F.integer(12), 12),
        (F.codebook([-2, -1, 0, 1, 2]), 3.5),
        (F.ternary(), 2),
        (F.mxfp4(), 4.25),
        (F.nvfp4(), 4.5),
        (F.nf4(), 4.5),
        (F.fp8(), 8),
        (F.float16(), 16),
    ],
)
def test_a_file_holds_the_packed_bits(format, bits, tmp_path):
    sf.save(tmp_path / "w", shipped(torch.randn(64, 4096), format))
    assert (tmp_path / "w").stat().st_size * 8 / 2**18 == pytest.approx(bits, abs=0.04)


def test_the_lowest_signed_code_survives_a_file():
    tx, w = sf.quantize("*", F.integer(3)), torch.tensor([[3.0, -3.0, 1.0]])
    leaf = sf.finalize(tx, 2 * w, sf.oneshot(tx, w)[1])
    assert through_a_file(leaf).values.tolist() == [[3, -4, 2]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.integer(17), "1 to 16"),
        (lambda: F.codebook([1.0]), "2 to 65536"),
        (lambda: F.codebook([0, 1, 1]), "different"),
        (lambda: F.codebook([0, math.inf]), "finite"),
        (lambda: F.codebook("nf4"), "list"),
        (lambda: F.fp8("e3m4"), "'e4m3' or 'e5m2'"),
        (lambda: F.integer(4, group=8, block=(1, 8)), "not both"),
        (lambda: F.integer(4, block="row"), r"\(outputs, inputs\)"),
        (lambda: F.integer(4, block=(0, 4)), "positive"),
    ],
)
def test_a_bad_format_says_what_to_write(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("format", [F.nvfp4(), F.mxfp4()], ids=lambda format: format.name)
def test_the_search_of_fp4_finds_the_best_scale_that_can_be_stored(format):
    w = torch.randn(32, 64)
    tx = sf.quantize("*", format, scales=sf.scales.least_squares())
    leaf = sf.finalize(tx, *sf.oneshot(tx, {"w": w}))["w"]
    stored = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    steps = (
        stored * leaf.grid["tensor_scale"] if format == F.nvfp4() else 2.0 ** torch.arange(-9, 9)
    )
    blocks, levels = w.view(-1, format.group, 1, 1), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    least = (blocks.abs() - steps[:, None] * levels).square().amin(3).sum(1).amin(1).sum()
    assert (leaf.dense() - w).square().sum() < 1.005 * least


@pytest.mark.slow
def test_mxfp4_rounds_activations_as_compressed_tensors_does():
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    x = torch.randn(1, 16, 64) * torch.logspace(-3, 3, 16)[:, None]
    arguments = preset_name_to_scheme("MXFP4", ["Linear"]).input_activations
    scale, zero_point = compute_dynamic_scales_and_zp(x, arguments, torch.nn.Identity())
    expected = fake_quantize(x, scale, zero_point, arguments)
    assert sf.Activation(format=F.mxfp4(), dynamic=(-1,))(x).equal(expected)
