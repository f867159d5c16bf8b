import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sparsefn as sf
from sparsefn.base.matmul import has_bfloat16, has_int8, has_narrow_int8
from sparsefn.export.torch import weight_only
from sparsefn.export.torch.rounding import Rounding
from tests import architectures
from tests.export.cases import (
    CHAINS,
    INT8,
    UINT8,
    Block,
    cnn,
    compressed,
    error,
    integer,
    logits,
    mlp,
    pruned,
    quantizer,
    reference,
    whole_graph,
)
from tests.support import assert_same

needs_int8 = pytest.mark.skipif(not has_narrow_int8(), reason="needs AVX2")
VNNI = has_int8(torch.device("cpu"))


def chosen(fast):
    return set(sf.export.kernels(fast).column("kernel").values())


@pytest.mark.parametrize("rows", [(1,), (3,), (), (7, 11)])
@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_gets_its_kernel_and_its_result(name, rows):
    (model, x), (make, kernel, _) = mlp(), CHAINS[name]
    if kernel == "int8" and not VNNI:
        kernel = "int4 weights" if name == "w4a4" else "int8 weights"
    small = compressed(model, make(sf.weights(model)), x)
    x = torch.randn(*rows, 96)
    fast, exact = sf.export.module(model, small), sf.export.module(model, small, exact=True)
    assert chosen(fast) == {kernel}
    assert sf.export.support("module", model, small) == sf.export.kernels(fast)
    close = 1e-2 if kernel == "int8" else 1e-3  # an input may round to the next code
    rough = 0.1 if name in ("w4a4", "thresholded") else 0.02  # where a small error makes a jump
    assert error(fast(x), reference(model, small, x)) < (rough if "weights" in kernel else close)
    assert error(exact(x), reference(model, small, x)) < close
    assert fast(x).is_contiguous()


@pytest.mark.parametrize("name", ["w8a8", "w4", "w8", "90%"])
def test_an_empty_batch_gives_an_empty_result(name):
    model, x = mlp()
    fast = sf.export.module(model, compressed(model, CHAINS[name][0](sf.weights(model)), x))
    assert fast(x[:0]).shape == (0, 5, 21)


@needs_int8
@pytest.mark.parametrize(
    "name", ["w8a8", "w8a8 unsigned inputs", "w4a4", "thresholded", "w8", "by token"]
)
def test_convolutions(name):
    model, x = cnn()
    small = compressed(model, CHAINS[name][0](sf.weights(model)), x)
    fast = sf.export.module(model, small)
    assert sf.export.kernels(fast)["stem.weight"]["kernel"] == (
        "dense" if name in ("w8", "by token") else "int8"
    )
    assert error(fast(x), reference(model, small, x)) < 5e-3
    assert error(copy.deepcopy(fast)(x[:1]), reference(model, small, x[:1])) < 5e-3


@needs_int8
def test_batch_norm_runs_inside_the_convolution():
    model, x = cnn()
    format = INT8 if VNNI else integer(7)  # so that the grouped convolutions get the kernel too
    small = compressed(model, quantizer(format, UINT8)(sf.weights(model)), x)
    fast, calls = sf.export.module(model, small), []
    fast.blocks[0].norm.register_forward_hook(lambda *_: calls.append(1))
    assert error(fast(x), reference(model, small, x)) < 5e-3
    assert not calls


@needs_int8
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 8, (1, 3), groups=4, padding=(0, 1)), (4, 5, 6)),
        (lambda: nn.Conv3d(2, 3, 2, stride=2, bias=False), (2, 2, 4, 5, 6)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 2, 5, 5)),
        (lambda: nn.ConvTranspose2d(2, 4, 3), (2, 2, 5, 5)),
    ],
)
def test_other_convolutions(layer, shape):
    model, x = layer(), torch.randn(shape)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 1e-5


@pytest.mark.parametrize("format", [UINT8, integer(4, symmetric=False)])
def test_other_sites_are_rounded_when_it_matters(format):
    model, x = cnn()
    small = compressed(model, whole_graph(format)(sf.weights(model)), x)
    fast = sf.export.module(model, small, exact=format.bits == 8)
    assert error(fast(x), reference(model, small, x)) < 2e-3
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 0.05


@pytest.mark.parametrize("chain", ["w8a8 unsigned inputs", "w4"])
@pytest.mark.parametrize("name", architectures.MODELS)
def test_real_architectures(name, chain):
    model, make_batch, _ = architectures.tiny(name)
    before, batch = copy.deepcopy(model.state_dict()), make_batch(16)
    small = compressed(model, CHAINS[chain][0](sf.weights(model)), batch)
    assert (
        error(logits(sf.export.module(model, small), batch), reference(model, small, batch)) < 0.02
    )
    assert_same(model.state_dict(), before)


def test_a_language_model_with_a_packed_embedding_generates():
    model, make_batch, _ = architectures.tiny("gpt2")
    small = compressed(model, sf.quantize(sf.weights(model, include=["*.c_*", "*.wte.*"]), INT8))
    fast, batch = sf.export.module(model, small), make_batch()
    assert chosen(fast) == {"lookup", "int8 weights"}
    assert error(logits(fast, batch), reference(model, small, batch)) < 0.02
    assert fast.generate(**batch, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (
        4,
        8,
    )


@pytest.mark.parametrize(
    "format", [UINT8, sf.formats.nvfp4(), integer(4, group=5), sf.formats.float16()]
)
def test_a_lookup_is_exact(format):
    model, ids = nn.Embedding(9, 32), torch.randint(9, (2, 7))
    small = compressed(model, sf.quantize(sf.weights(model, include="*"), format))
    assert_same(sf.export.module(model, small)(ids), sf.dense(small)["weight"][ids])


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_block_sparse_on_request(rows):
    model, x = nn.Linear(128, 64), torch.randn(rows, 128)
    small = compressed(model, sf.prune("weight", 0.75, pattern=sf.patterns.block(16, 16)))
    fast = sf.export.module(model, small, kernels={"weight": "bsr"})
    assert fast.kernel.kept.shape == (8, 16, 16)
    assert error(fast(x), reference(model, small, x)) < 1e-6
    with pytest.raises(ValueError, match=r"cannot run on 'int8'.*'csr', 'bsr'"):
        sf.export.module(model, small, kernels={"*": "int8"})


@pytest.mark.parametrize(("name", "most"), [("w4", 0.2), ("w8a8", 0.3), ("90%", 0.25)])
def test_the_module_is_smaller_and_its_state_loads(name, most):
    model, other, x = nn.Linear(256, 256), nn.Linear(256, 256), torch.randn(9, 256)
    fast, target = (
        sf.export.module(m, compressed(m, CHAINS[name][0]("weight"), x * k))
        for k, m in ((1, model), (2, other))
    )
    assert sum(leaf.nbytes for leaf in fast.state_dict().values()) < most * model.weight.nbytes
    target(x)
    target.load_state_dict(fast.state_dict())
    assert_same(target(x), fast(x))


@pytest.mark.parametrize("name", ["w8a8", "w4", "90%"])
def test_half_precision_models(name):
    model, x = (part.bfloat16() for part in mlp())
    small = compressed(model, CHAINS[name][0](sf.weights(model)), x)
    out = sf.export.module(model, small)(x)
    assert out.dtype == torch.bfloat16
    assert error(out, reference(model, small, x)) < 0.02


@given(st.integers(0, 255), st.booleans(), st.sampled_from([3, 8]))
def test_bytes_are_rounded_as_in_training(zero, symmetric, bits):
    format = integer(bits, symmetric=symmetric)
    grid = {
        "scale": torch.tensor(0.25),
        **({} if symmetric else {"zero_point": torch.tensor(zero % 2.0**bits)}),
    }
    values = torch.cat([torch.arange(-600, 600) / 8, torch.tensor([torch.inf, -torch.inf, 1e30])])
    activation = sf.Activation(format=format, grid=grid)
    codes, step, zero = Rounding(activation).as_bytes(values)
    assert_same((codes.int() - zero) * step, activation(values))


def test_a_model_that_reads_a_weight_is_told_what_to_pass():
    class Reader(nn.Linear):
        def __init__(self):
            super().__init__(32, 32)
            self.inner = nn.Linear(32, 32)

        def forward(self, x, transposed=False):
            return x @ self.inner.weight if transposed else F.linear(x, self.inner.weight)

    model, x = Reader(), torch.randn(2, 32)
    small = compressed(model, sf.quantize("inner.weight", INT8))
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 0.01
    with pytest.raises(TypeError, match=r"kernels=\{'inner.weight': 'dense'\}"):
        sf.export.module(model, small)(x, True)


@pytest.mark.parametrize("case", ["convolutions", "mixed", "tapped"])
def test_it_compiles_whole(case):
    model, x = mlp() if case == "mixed" else cnn()
    weights = sf.weights(model)
    tx = {
        "convolutions": quantizer(INT8, UINT8)(weights),
        "mixed": sf.chain(sf.prune("0.weight", 0.9), sf.quantize(weights, integer(4))),
        "tapped": whole_graph(integer(6))(weights),
    }[case]
    fast = sf.export.module(model, compressed(model, tx, x))
    compiled = torch.compile(
        fast, fullgraph=True, backend="aot_eager" if case == "tapped" else "inductor"
    )
    assert error(compiled(x), fast(x)) < 0.01


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("name", "kernel"), [("2:4", "2:4"), ("w8a8", "int8")])
def test_on_a_gpu(name, kernel):
    model, x = nn.Linear(128, 128).cuda().half(), torch.randn(3, 128).cuda().half()
    make = pruned(0.5, pattern=sf.patterns.n_of_m(2, 4)) if name == "2:4" else CHAINS[name][0]
    small = compressed(model, make("weight"), x)
    fast = sf.export.module(model, small)
    assert chosen(fast) == {kernel}
    assert error(fast(x), reference(model, small, x)) < 0.01


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="needs bfloat16 products")
def test_a_float_head_that_bfloat16_holds_is_halved():
    model = (
        nn.Sequential(nn.Embedding(2048, 64), nn.Linear(64, 64), nn.Linear(64, 2048))
        .bfloat16()
        .float()
    )
    model[2].weight, ids = model[0].weight, torch.randint(2048, (5,))
    small = compressed(model, sf.quantize("1.weight", INT8))
    fast = sf.export.module(model, small)
    assert chosen(fast) == {"int8 weights", "bfloat16 weights"}
    assert error(fast(ids), reference(model, small, ids)) < 0.01
    assert chosen(sf.export.module(model, small, exact=True)) == {"dense"}


class Helped(Block):
    def scaled(self, x):
        return 2 * x if isinstance(x, torch.Tensor) else x

    def forward(self, x):
        return self.second(self.first(self.scaled(x)))


class Typed(Block):
    def forward(self, x):
        return self.second(self.first(2 * x if x.dtype is torch.float32 else x))


class Written(Block):
    def forward(self, x):
        y = self.first(x)
        y.view(len(y), -1)[:, :100].zero_()
        return self.second(y)


@pytest.mark.parametrize("kind", [Helped, Typed, Written])
def test_code_that_a_trace_would_misread_is_left_as_it_is(kind):
    model, x = kind().eval(), torch.randn(2, 8, 5, 5)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 1e-3


@settings(max_examples=150)
@given(st.data())
def test_convolutions_of_any_geometry(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 16]))
    inputs, outputs, kernel, stride, dilation = (data.draw(st.integers(1, 4)) for _ in range(5))
    padding = data.draw(st.integers(0, 4))
    least = max(1, dilation * (kernel - 1) + 1 - 2 * padding)
    x = torch.randn(
        2, inputs * groups, *(data.draw(st.integers(least, least + 4)) for _ in range(axes))
    )
    model = getattr(nn, f"Conv{axes}d")(
        inputs * groups, outputs * groups, kernel, stride, padding, dilation, groups
    )
    small = compressed(
        model, quantizer(INT8, UINT8, scales=sf.scales.min_max())(sf.weights(model)), x
    )
    assert error(sf.export.module(model, small)(x), reference(model, small, x)) < 1e-4


def test_tied_layers_both_round_their_outputs():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.randn(9, 32)
    model[2].weight = model[0].weight
    where = sf.weights(model)
    tx = sf.chain(
        sf.quantize(where, INT8),
        sf.quantize_activations(where, integer(4), at=("inputs", "outputs")),
    )
    small = compressed(model, tx, x)
    fast = sf.export.module(model, small, exact=not VNNI)  # else in bfloat16, which moves codes
    assert error(fast(x), reference(model, small, x)) < 1e-3


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["w4", "w4 short group", "ternary", "w8", "w8 unsigned"])
def test_many_rows_meet_weights_that_are_decoded_in_pieces(name, bfloat16, monkeypatch):
    monkeypatch.setattr(weight_only, "_PIECE", 64 * 128)
    monkeypatch.setattr(weight_only, "_BFLOAT16", bfloat16)
    model, x = nn.Linear(100, 200), torch.randn(2, 70, 100)
    small = compressed(model, CHAINS[name][0]("weight"))
    fast = sf.export.module(model, small)
    for run in (fast, torch.compile(fast, fullgraph=True, backend="aot_eager")):
        assert error(run(x), reference(model, small, x)) < 0.01
    torch.compiler.reset()


def test_nibbles_packed_for_another_cpu_are_refused(monkeypatch):
    model = nn.Linear(64, 64)
    small = compressed(model, CHAINS["w4"][0]("weight"))
    with monkeypatch.context() as patch:
        patch.setattr(weight_only, "_NIBBLES", "nibbles_for_another")
        state = sf.export.module(model, small).state_dict()
    with pytest.raises(RuntimeError, match="nibbles_for_another"):
        sf.export.module(model, small).load_state_dict(state)


@needs_int8
def test_an_image_of_bytes_is_refused_and_not_taken_for_codes():
    model, x = cnn()
    fast = sf.export.module(model, compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x))
    with pytest.raises(TypeError, match="takes floats"):
        fast(x.byte())
