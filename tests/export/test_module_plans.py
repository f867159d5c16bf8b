"""What `sf.export.module` fuses, which kernel a layer of real size gets, and what it checks."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsefn as sf
from sparsefn.export.torch import candidates, fusing, saturation
from sparsefn.torch_compat import kernels
from tests.export.cases import (
    CHAINS,
    INT8,
    UINT8,
    Block,
    cnn,
    compressed,
    error,
    integer,
    mlp,
    quantizer,
    reference,
    with_statistics,
)
from tests.export.test_module import assert_runs, calls, chosen, exported_in_int8, needs_int8

pytestmark = needs_int8
W8A8 = quantizer(INT8, UINT8)


def column(fast, name):
    return list(sf.export.kernels(fast).column(name).values())


def on_decoded_weights(model, small, x):
    return sf.call(model, sf.dense(small), {}, x)[0]


def stages(activation):
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), activation()]
    layers += [nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.BatchNorm2d(16), activation()]
    layers += [nn.Conv2d(16, 8, 1), activation()]
    return with_statistics(nn.Sequential(*layers)), torch.randn(4, 3, 12, 12)


FUNCTIONS = {
    "ReLU": nn.ReLU,
    "ReLU6": nn.ReLU6,
    "hardtanh": nn.Hardtanh,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "SiLU": lambda: nn.SiLU(True),
    "sigmoid": nn.Sigmoid,
    "GELU": lambda: nn.GELU("tanh"),
    "leaky ReLU": lambda: nn.LeakyReLU(0.2),
}


@pytest.mark.parametrize("bits", [7, 8])  # without VNNI, only 7 bits need no remainder
@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation_functions_run_inside_int8_kernels(name, bits):
    model, x = stages(FUNCTIONS[name])
    small = compressed(model, quantizer(integer(bits), UINT8)(sf.weights(model)), x)
    fast = sf.export.module(model, small)
    assert error(fast(x), reference(model, small, x)) < 2e-3
    assert column(fast, "fused") == [f"BatchNorm, {name}, rounding"] * 2 + [name]
    assert chosen(fast) == {"int8"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_convolution_that_is_slower_in_int8_runs_in_float(name, monkeypatch):
    monkeypatch.setattr(fusing, "_MUCH_WORK", 0)
    model, x = stages(FUNCTIONS[name])
    fast, small = exported_in_int8(model, x)
    assert error(fast(x), on_decoded_weights(model, small, x)) < 1e-5
    assert (chosen(fast), set(column(fast, "reason"))) == (
        {"float"},
        {"int8 is slower at this size"},
    )
    names = [name.partition(".")[0] for name in calls(fast, x)]
    assert (names.count("_convolution_pointwise"), names.count("linear")) == (2, 1)


@pytest.mark.parametrize("options", [{"exact": True}, {"kernels": {"*.weight": "int8"}}])
def test_int8_on_request_stays_int8(options, monkeypatch):
    monkeypatch.setattr(fusing, "_MUCH_WORK", 0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)), torch.randn(2, 3, 8, 8)
    small = compressed(model, W8A8(sf.weights(model)), x)
    fast = sf.export.module(model, small, **options)
    assert error(fast(x), reference(model, small, x)) < 1e-3
    assert chosen(fast) == {"int8"}


def test_the_kernel_follows_the_size_of_the_image():
    model = nn.Conv2d(128, 128, 3, padding=1)
    nn.init.normal_(model.weight).data.pow_(3)  # with long tails, as after training
    fast, _ = exported_in_int8(model, torch.randn(1, 128, 3, 3))
    for side, kernel in ((1, "float"), (20, "int8"), (1, "float")):
        fast(torch.randn(1, 128, side, side))
        assert chosen(fast) == {kernel}


def test_narrow_linear_layers_of_a_large_model_run_in_float():
    model, x = nn.Sequential(nn.Linear(1024, 768), nn.Linear(768, 8)), torch.randn(9, 1024)
    nn.init.normal_(model[0].weight)
    fast, small = exported_in_int8(model, x)
    assert column(fast, "kernel") == ["int8", "float"]
    assert error(fast(x), model(x).detach()) < error(reference(model, small, x), model(x).detach())


@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(3, 8, 1), lambda: nn.Linear(8, 2**14)])
def test_a_trained_layer_in_float_still_clips_its_inputs(layer, monkeypatch):
    monkeypatch.setattr(fusing, "_MUCH_WORK", 0)
    monkeypatch.setattr(candidates, "int8_is_faster", lambda *work: False)
    model, x = layer(), torch.randn(2, 3, 8, 8)
    small = compressed(model, W8A8("weight"), x)
    small["weight"] = copy.copy(small["weight"])
    vars(small["weight"])["trained"] = True
    fast = sf.export.module(model, small)
    assert error(fast(9 * x), reference(model, small, 9 * x)) < 0.01
    assert chosen(fast) == {"float"}


def test_the_norms_and_padding_of_timm_are_fused():
    timm = pytest.importorskip("timm")
    first, norm = nn.Conv2d(3, 8, 3), timm.layers.BatchNormAct2d(8, act_layer=nn.Hardswish)
    model = with_statistics(nn.Sequential(first, norm, nn.Conv2d(8, 8, 1)))
    fast, small = exported_in_int8(model, x := torch.randn(2, 3, 8, 8))
    assert error(fast(x), reference(model, small, x)) < 2e-3
    assert column(fast, "fused") == ["BatchNorm, hardswish, rounding"]


@given(
    st.integers(1, 70), st.integers(1, 9), st.sampled_from([-128, 127, None]), st.integers(0, 99)
)
def test_extreme_codes_and_inputs_are_summed_exactly(inputs, rows, code, seed):
    generator, layer = torch.Generator().manual_seed(seed), nn.Linear(inputs, 5, bias=False)
    codes = torch.randint(-128, 128, (5, inputs), generator=generator, dtype=torch.int8)
    codes = codes if code is None else codes.fill_(code)
    x = torch.randint(250, 256, (rows, inputs), generator=generator).float()
    unit = {"scale": torch.tensor(1.0), "zero_point": torch.tensor(0.0)}
    leaf = sf.Compressed(
        codes,
        torch.float32,
        format=INT8,
        grid={"scale": torch.ones(1, 5, 1, 1, 1, 1, 1)},
        activations={"input": sf.Activation(format=UINT8, grid=unit)},
    )
    fast = sf.export.module(layer, {"weight": leaf})
    assert chosen(fast) == {"int8"}
    assert fast(x).equal(x @ codes.float().T)


@pytest.mark.parametrize("shape", [(6, 32), (6, 7), (6, 16, 3, 3), (6, 3, 5)])
def test_no_two_neighbouring_codes_can_saturate_once_split(shape, monkeypatch):
    monkeypatch.setattr(saturation, "saturates", lambda: True)
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    safe, remainder = saturation.split_codes(codes)
    in_order = safe.movedim(1, -1).flatten(1).int()
    sums = in_order[:, 1:] + in_order[:, :-1]
    assert 255 * sums[:, :: 2 if shape[1] % 16 == 0 else 1].abs().max() < 2**15
    assert remainder.values.sum() == codes.int().sum() - safe.int().sum()


def test_a_kernel_that_gives_a_wrong_result_is_replaced(monkeypatch):
    monkeypatch.setattr(fusing, "_MUCH_WORK", 0)
    model, x = stages(nn.ReLU)
    fast, small = exported_in_int8(model, x)
    assert kernels.has_float_convolution(x.device)
    right = kernels.float_convolution
    monkeypatch.setattr(kernels, "float_convolution", lambda *args: right(*args) + 1)
    for _ in range(2):
        assert error(fast(x), on_decoded_weights(model, small, x)) < 1e-5
    assert column(fast, "reason")[0] == "oneDNN gave another result"


class Padded(Block):
    def forward(self, x, extra=0):
        return F.pad(super().forward(x), (0, x.shape[-1] % 3 + extra))


class Selecting(Block):
    def forward(self, x):
        kept = (out := super().forward(x))[out > 1]
        return kept.sum() / len(kept)


class Overwriting(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class Nested(Block):
    def forward(self, x):
        out = super().forward(x)
        return {"parts": out.unbind(), "best": out.max(1)[0], "name": "block", "given": x}


class Outside(Block):
    def forward(self, x):
        return super().forward(x) * self.get_factor()


@pytest.mark.parametrize("kind", [Padded, Selecting, Overwriting, Nested])
def test_later_calls_may_have_other_shapes_and_values(kind):
    model = kind().eval()
    small = compressed(model, W8A8(sf.weights(model)), torch.randn(2, 8, 5, 5))
    fast = sf.export.module(model, small)
    applied = sf.apply(lambda params, x: sf.call(model, params, {}, x)[0], small)
    for shape in [(2, 8, 5, 5), (2, 8, 5, 5), (3, 8, 5, 4), *((1, 8, 2, n) for n in range(2, 18))]:
        x = torch.randn(shape)
        found, wanted = fast(given := x.clone()), applied(x)
        for out in (found, wanted) if kind is Nested else ():
            assert out.pop("name") == "block"
        torch.testing.assert_close(found, wanted, atol=0.03, rtol=0)
        assert given.equal(x)


def test_arguments_and_tensors_from_outside_are_not_frozen():
    model, x, factor = Padded().eval(), torch.randn(2, 8, 6, 6), [torch.tensor(1.0)]
    fast, _ = exported_in_int8(model, x)
    assert [fast(x, extra=n).shape[-1] for n in (1, 2, 1)] == [7, 8, 7]
    model = Outside().eval()
    model.get_factor = lambda: factor[0]
    fast, _ = exported_in_int8(model, x)
    before, factor[0] = fast(x), torch.tensor(2.0)
    assert error(fast(x), 2 * before) < 1e-3


def test_new_weights_and_statistics_take_effect():
    (model, x), (other, _) = cnn(), cnn()
    (fast, _), (target, _) = exported_in_int8(model, x), exported_in_int8(other, 2 * x)
    assert not target(x).equal(fast(x))
    target.load_state_dict(fast.state_dict())
    assert target(x).equal(fast(x))
    target.blocks[1].other.running_mean = target.blocks[1].other.running_mean + 1
    assert not target(x).equal(fast(x))


def test_it_runs_in_inference_mode_and_in_threads():
    model, x = cnn()
    (fast, small), found = exported_in_int8(model, x), []
    run = torch.inference_mode()(lambda: found.extend(fast(x.clone()) for _ in range(3)))
    threads = [threading.Thread(target=run) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    found.append(fast(x))
    assert len(found) == 10
    assert max(error(out, reference(model, small, x)) for out in found) < 5e-3


@pytest.mark.parametrize(
    "name", ["w8a8", "by token", "by tensor", "w8", "w4", "90%", "thresholded"]
)
def test_linear_kernels_go_through_torch_export(name):
    model, x = mlp()
    fast = sf.export.module(model, compressed(model, CHAINS[name][0](sf.weights(model)), x))
    assert error(torch.export.export(fast, (x,)).module()(x), fast(x)) < 1e-3


def test_a_fused_model_goes_through_torch_export_with_a_free_batch():
    model, x = cnn()
    fast, _ = exported_in_int8(model, x)
    wanted, free = fast(x), ({0: torch.export.Dim.DYNAMIC},)
    assert (
        error(torch.export.export(fast, (x,), dynamic_shapes=free).module()(x[:3]), wanted[:3])
        < 5e-3
    )


@pytest.mark.parametrize("name", ["by tensor", "by token", "w8a8"])
@pytest.mark.parametrize("make", [mlp, cnn])
def test_a_batch_may_be_empty(name, make):
    model, x = make() if make is mlp else stages(nn.ReLU)
    fast = sf.export.module(model, compressed(model, CHAINS[name][0](sf.weights(model)), x))
    assert fast(x[:0]).shape == model(x[:0]).shape


def with_a_large_idle_feature(format):
    model, x = nn.Sequential(nn.Linear(64, 48)), torch.randn(12, 64)
    model[0].weight.data[:, 5] = 0
    model[0].weight.data[:, 6] = 0.5  # so that the zero points are far from the middle
    x[:, 5] *= 1e5
    return model, compressed(model, sf.quantize(sf.weights(model), format)), x


@pytest.mark.parametrize("format", [UINT8, integer(4, group=32, symmetric=False)])
def test_a_weight_only_kernel_leaves_bfloat16_where_terms_cancel(format):
    model, small, x = with_a_large_idle_feature(format)
    fast = sf.export.module(model, small)
    fast(torch.zeros_like(x))
    assert "weights" in chosen(fast).pop()
    for _ in range(3):
        assert error(fast(x), reference(model, small, x)) < 1e-4
    assert chosen(fast) == {"float"}


def test_an_example_shows_which_layer_must_be_dense():
    class Difference(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return self[1](hidden + 500) - self[1](torch.full_like(hidden, 500))

    model, x = Difference(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(9, 32)
    model[1].weight.data.abs_()  # so that each of its results is right by itself
    small = compressed(model, sf.quantize(sf.weights(model), INT8))
    fast = sf.export.module(model, small, x)
    assert column(fast, "kernel") == ["int8 weights", "dense"]
    assert list(sf.export.kernels(fast).column("reason")) == ["1.weight"]
    assert error(fast(x), reference(model, small, x)) < 0.01


def test_a_model_that_no_kernel_can_match_is_refused():
    model = nn.Sequential(nn.Linear(32, 32))
    small = compressed(model, sf.quantize(sf.weights(model), INT8))
    model.register_forward_hook(lambda module, args, out: out if module is model else -out)
    with pytest.raises(ValueError, match="the exported module does not compute"):
        sf.export.module(model, small, torch.randn(9, 32))


def test_a_layer_that_was_left_out_of_int8_is_not_rounded_to_bfloat16():
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(9, 32)
    tx = sf.chain(
        sf.quantize(sf.weights(model), INT8),
        sf.quantize_activations(["0.weight", "1.weight"], UINT8),
        sf.quantize_activations("2.weight", integer(16)),
    )
    fast = sf.export.module(model, small := compressed(model, tx, x))
    assert column(fast, "kernel") == ["int8", "int8", "dense", "dense"]
    assert error(fast(x), reference(model, small, x)) < 1e-3


@pytest.mark.parametrize("exact", [False, True])
def test_a_recurrent_layer_keeps_its_one_kernel_unless_it_must_be_exact(exact):
    model, x = nn.LSTM(16, 16), torch.randn(5, 2, 16)
    small = compressed(model, quantizer(INT8, UINT8, dynamic="tensor")(sf.weights(model)))
    fast = sf.export.module(model, small, x, exact=exact)
    wanted = sf.apply(lambda params: sf.call(model, params, {}, x)[0][0], small)()
    assert ("lstm" in calls(fast, x)) != exact
    assert error(fast(x)[0], wanted.detach()) < (1e-6 if exact else 0.01)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_runs_in_int8_on_request(kind):
    model, x = kind(16, 16, 2, bidirectional=True), torch.randn(5, 2, 16)
    small = compressed(model, quantizer(INT8, UINT8, dynamic="tensor")(sf.weights(model)))
    assert set(column(sf.export.module(model, small), "reason")) == {"int8 is slower at this size"}
    fast = sf.export.module(model, small, kernels={"weight_*": "int8"})
    assert_runs("int8", fast, x)
    wanted = sf.apply(lambda params: sf.call(model, params, {}, x)[0][0], small)()
    assert error(fast(x)[0], wanted.detach()) < 1e-3


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy])
def test_the_attention_of_torch_runs_in_int8(copied):
    class Translator(nn.Transformer):
        def forward(self, x):
            return super().forward(x, x[:, :3])

    model, x = Translator(32, 2, 1, 1, 48, batch_first=True).eval(), torch.randn(4, 7, 32)
    fast, small = exported_in_int8(model, x)
    fast = copied(fast)
    assert_runs("int8", fast, x)
    assert "linear" not in calls(fast, x)
    assert error(fast(x), reference(model, small, x)) < 3e-3
    assert error(torch.export.export(fast, (x,)).module()(x), fast(x)) < 0.02


def test_weights_that_a_model_hands_to_the_attention_function_run_on_their_kernels():
    class Attention(nn.ModuleDict):
        def forward(self, x):
            weights = {f"{role}_proj_weight": self[role].weight for role in "qkv"}
            unused, out = (None, None, None, None, False, 0.0), (self["o"].weight, self["o"].bias)
            return F.multi_head_attention_forward(
                x, x, x, 32, 2, *unused, *out, use_separate_proj_weight=True, **weights
            )[0]

    model, x = Attention({role: nn.Linear(32, 32) for role in "qkvo"}), torch.randn(5, 2, 32)
    fast, small = exported_in_int8(model.eval(), x)
    assert chosen(fast) == {"int8"}
    assert not any(leaf.ndim == 2 for leaf in fast.parameters())  # so only the kernels can run
    assert error(fast(x), reference(model, small, x)) < 3e-3


def test_an_example_shows_which_weights_the_model_reads():
    class Reader(nn.Sequential):
        def forward(self, x):
            return self[0](x) @ self[1].weight.T

    model, x = Reader(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(9, 32)
    small = compressed(model, sf.quantize(sf.weights(model), INT8))
    fast = sf.export.module(model, small, x)
    assert column(fast, "kernel") == ["int8 weights", "dense"]
    assert error(fast(x), reference(model, small, x)) < 0.01
