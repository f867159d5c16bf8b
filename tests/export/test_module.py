import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

import sparsefn as sf
from sparsefn.base.matmul import has_bfloat16, has_narrow_int8
from sparsefn.export.torch import candidates, quantized_kernels, weight_only
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.torch_compat import kernels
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


# For each kernel, the operators of which it must call one. A probe is no proof that it ran.
OPERATORS = {
    "int8": {"_int_mm", "qlinear_pointwise", "qconv_pointwise"},
    "int4 weights": {"_weight_int4pack_mm_for_cpu"},
    "int8 weights": {"_weight_int8pack_mm"},
    "csr": {"sparse_compressed_tensor", "embedding_bag"},
    "dense": {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d"},
}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def calls(fast, x):
    """The torch functions that a module calls once it is warm."""
    fast(x)
    with Calls() as recorder:
        fast(x)
    return recorder.names


def chosen(fast):
    return set(sf.export.kernels(fast).column("kernel").values())


def assert_runs(kernel, fast, x):
    assert chosen(fast) == {kernel}
    assert OPERATORS[kernel] & set(calls(fast, x))


def chain_and_kernel(name):
    """Skips a chain whose linear kernel this CPU cannot run."""
    make, kernel, _ = CHAINS[name]
    if kernel == "int8" and not has_narrow_int8():
        pytest.skip("the int8 linear kernel needs AVX2")
    return make, kernel


@pytest.mark.parametrize("rows", [(1,), (3,), (), (7, 11)])
@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_gets_its_kernel_and_its_result(name, rows):
    (model, x), (make, kernel) = mlp(), chain_and_kernel(name)
    small = compressed(model, make(sf.weights(model)), x)
    x = torch.randn(*rows, 96)
    fast, exact = sf.export.module(model, small), sf.export.module(model, small, exact=True)
    assert_runs(kernel, fast, torch.randn(3, 96))
    assert sf.export.support("module", model, small) == sf.export.kernels(fast)
    close = 1e-2 if kernel == "int8" else 1e-3  # an input may round to the next code
    assert error(fast(x), reference(model, small, x)) < (0.02 if "weights" in kernel else close)
    assert error(exact(x), reference(model, small, x)) < close
    assert fast(x).is_contiguous()


@pytest.mark.parametrize("name", [name for name in CHAINS if CHAINS[name][1] == "int8"])
def test_a_cpu_without_int8_products_gets_a_weight_only_kernel(name, monkeypatch):
    monkeypatch.setattr(candidates, "has_narrow_int8", lambda: False)
    model, x = mlp()
    small = compressed(model, CHAINS[name][0](sf.weights(model)), x)
    fast, exact = sf.export.module(model, small), sf.export.module(model, small, exact=True)
    assert_runs("int4 weights" if name == "w4a4" else "int8 weights", fast, x)
    rough = 0.1 if name in ("w4a4", "thresholded") else 0.02  # where a small error makes a jump
    assert error(fast(x), reference(model, small, x)) < rough
    assert error(exact(x), reference(model, small, x)) < 1e-3


@needs_int8
@pytest.mark.parametrize(("rows", "operator"), [(2, "_int_mm"), (20, "qlinear_pointwise")])
def test_the_int8_linear_kernel_is_exact_on_weights_that_cannot_saturate(
    rows, operator, monkeypatch
):
    monkeypatch.setattr(quantized_kernels, "_has_matmul", lambda device: True)
    model, x = nn.Linear(96, 24), torch.randn(rows, 96)
    small = compressed(model, quantizer(integer(7), UINT8)("weight"), x)
    fast = sf.export.module(model, small)
    assert operator in calls(fast, x)
    assert error(fast(x), reference(model, small, x)) < 1e-5


@pytest.fixture
def remove_operator(monkeypatch):
    """Makes torch look like a build without one of its private operators."""
    probes = [getattr(kernels, name) for name in dir(kernels) if name.startswith("has_")]

    def forget():
        for probe in probes:
            probe.cache_clear()

    forget()
    yield monkeypatch
    forget()


@pytest.mark.parametrize(
    ("operator", "format", "lost", "kernel"),
    [
        ("_weight_int4pack_mm_for_cpu", integer(4), "int4 weights", "int8 weights"),
        ("_convert_weight_to_int4pack_for_cpu", integer(4, group=32), "int4 weights", "dense"),
        ("_weight_int8pack_mm", INT8, "int8 weights", "dense"),
    ],
)
def test_a_torch_without_a_kernel_takes_the_next_and_says_so(
    operator, format, lost, kernel, remove_operator
):
    remove_operator.delattr(torch, operator)
    model, x = mlp()
    small = compressed(model, sf.quantize(sf.weights(model), format))
    fast = sf.export.module(model, small)
    assert_runs(kernel, fast, x)
    assert sf.export.kernels(fast)["0.weight"]["unavailable"] == lost
    assert error(fast(x), reference(model, small, x)) < 0.02
    with pytest.raises(ValueError, match=f"'{lost}', which this torch lacks"):
        sf.export.module(model, small, kernels={"0.weight": lost})


@needs_int8
def test_a_torch_without_onednn_keeps_rounding_inputs(remove_operator):
    remove_operator.setattr(torch.ops, "onednn", None)
    model, x = cnn()
    small = compressed(model, quantizer(integer(7), integer(4))(sf.weights(model)), x)
    fast = sf.export.module(model, small, exact=True)
    assert_runs("dense", fast, x)
    assert set(sf.export.kernels(fast).column("unavailable").values()) == {"int8"}
    assert error(fast(x), reference(model, small, x)) < 1e-5


@pytest.mark.parametrize("name", ["w8a8", "w4", "w8", "90%"])
def test_an_empty_batch_gives_an_empty_result(name):
    (model, x), (make, kernel) = mlp(), chain_and_kernel(name)
    fast = sf.export.module(model, compressed(model, make(sf.weights(model)), x))
    assert_runs(kernel, fast, x)
    assert fast(x[:0]).shape == (0, 5, 21)


@needs_int8
@pytest.mark.parametrize(
    "name", ["w8a8", "w8a8 unsigned inputs", "w4a4", "thresholded", "w8", "by token"]
)
def test_convolutions(name):
    model, x = cnn()
    small = compressed(model, CHAINS[name][0](sf.weights(model)), x)
    fast, is_int8 = sf.export.module(model, small), name not in ("w8", "by token")
    assert sf.export.kernels(fast)["stem.weight"]["kernel"] == ("int8" if is_int8 else "dense")
    assert error(fast(x), reference(model, small, x)) < 5e-3
    assert ("qconv_pointwise" in calls(fast.stem, x)) == is_int8
    assert error(fast(x), reference(model, small, x)) < 5e-3
    assert error(copy.deepcopy(fast)(x[:1]), reference(model, small, x[:1])) < 5e-3


def exported_in_int8(model, x):
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    return sf.export.module(model, small), small


@needs_int8
@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_batch_norm_runs_inside_the_convolution(copied):
    model, x = cnn()
    fast, small = exported_in_int8(model, x)
    fast = copied(fast)
    names = calls(fast, x)
    in_head = calls(fast.head, torch.ones(6, 200)).count("qconv_pointwise")
    assert (names.count("qconv_pointwise") - in_head, names.count("batch_norm")) == (5, 0)
    assert sf.export.kernels(fast)["blocks.0.first.weight"]["fused"] == "BatchNorm, ReLU, rounding"
    assert error(fast(x), reference(model, small, x)) < 5e-3


@needs_int8
def test_hooks_and_edits_after_the_export_take_effect():
    model, x = cnn()
    (fast, _), seen = exported_in_int8(model, x), []
    assert "batch_norm" not in calls(fast, x)
    with fast.blocks[0].norm.register_forward_hook(lambda *_: seen.append(1)):
        assert calls(fast, x).count("batch_norm") == len(seen) == 2  # the other block stays fused
        assert "fused" not in sf.export.kernels(fast)["blocks.0.first.weight"]
    assert "batch_norm" not in calls(fast, x)
    fast.head = nn.Identity()
    assert fast(x).shape == (6, 200)


@needs_int8
@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (lambda: nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 9), "int8"),
        (lambda: nn.Conv2d(4, 8, (1, 3), groups=4, padding=(0, 1)), (4, 5, 6), "int8"),
        (lambda: nn.Conv3d(2, 3, 2, stride=2, bias=False), (2, 2, 4, 5, 6), "int8"),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 2, 5, 5), "dense"),
        (lambda: nn.ConvTranspose2d(2, 4, 3), (2, 2, 5, 5), "dense"),
    ],
)
def test_other_convolutions(layer, shape, kernel):
    model, x = layer(), torch.randn(shape)
    fast, small = exported_in_int8(model, x)
    assert_runs(kernel, fast, x)
    assert error(fast(x), reference(model, small, x)) < 1e-5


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
    fast, expected = sf.export.module(model, small), reference(model, small, batch)
    for _ in range(2):  # fusion starts with the second call
        assert error(logits(fast, batch), expected) < 0.02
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


@pytest.mark.parametrize(("name", "most"), [("w4", 0.2), ("w8", 0.3), ("w8a8", 0.3), ("90%", 0.25)])
def test_the_module_is_smaller_and_its_state_loads(name, most):
    model, other, x = nn.Linear(256, 256), nn.Linear(256, 256), torch.randn(9, 256)
    make, kernel = chain_and_kernel(name)
    fast, target = (
        sf.export.module(m, compressed(m, make("weight"), x * k))
        for k, m in ((1, model), (2, other))
    )
    assert_runs(kernel, fast, x)
    assert sum(leaf.nbytes for leaf in fast.state_dict().values()) < most * model.weight.nbytes
    target(x)
    target.load_state_dict(fast.state_dict())
    assert_same(target(x), fast(x))


@pytest.mark.parametrize("name", ["w8a8", "w8", "w4", "90%"])
def test_half_precision_models(name):
    model, x = (part.bfloat16() for part in mlp())
    make, kernel = chain_and_kernel(name)
    small = compressed(model, make(sf.weights(model)), x)
    assert_runs(kernel, fast := sf.export.module(model, small), x)
    out = fast(x)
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
    codes, step, zero = ActivationQuantizer(activation).as_bytes(values)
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


@needs_int8
@pytest.mark.slow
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
    assert chosen(fast) >= ({"csr", "int4 weights"} if case == "mixed" else {"int8"})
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


class Conditional(Block):
    def forward(self, x):
        if torch.is_tensor(x) and x.max() > 1:
            x = x / 2
        return self.second(self.first(x))


@needs_int8
@pytest.mark.parametrize(
    ("kind", "is_fused"), [(Helped, True), (Typed, True), (Written, False), (Conditional, False)]
)
def test_a_block_keeps_its_meaning_whatever_its_first_input_was(kind, is_fused):
    model, x = kind().eval(), torch.randn(2, 8, 5, 5)
    fast, small = exported_in_int8(model, x)
    assert_runs("int8", fast, torch.zeros_like(x))  # on zeros, a wrong graph gives the right result
    assert error(fast(x), reference(model, small, x)) < 1e-3
    assert bool(sf.export.kernels(fast).column("fused")) == is_fused


@needs_int8
@pytest.mark.parametrize("kind", [Block, Helped])
def test_the_compiler_gets_one_graph_with_the_int8_kernels(kind):
    model, x, graphs = kind().eval(), torch.randn(2, 8, 5, 5), []
    fast, small = exported_in_int8(model, x)
    fast(x)
    compiled = torch.compile(fast, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert error(compiled(x), reference(model, small, x)) < 5e-3
    assert graphs[0].code.count("sparsefn.int8_convolution(") == 2
    torch.compiler.reset()


class Keeping(Block):
    def forward(self, x):
        self.kept["features"].append(out := self.second(self.first(x)))
        return out


class Counting(Block):
    def forward(self, x):
        self.count += 1
        return self.second(self.first(x))


@needs_int8
@pytest.mark.parametrize("kind", [Keeping, Counting])
def test_side_effects_of_forward_happen_once_for_each_call(kind):
    model, x = kind().eval(), torch.randn(2, 8, 5, 5)
    model.kept, model.count = {"features": []}, 0
    small = compressed(copy.deepcopy(model), quantizer(integer(7), UINT8)(sf.weights(model)), x)
    fast = sf.export.module(model, small)
    assert_runs("int8", fast, x)
    assert fast.count + len(fast.kept["features"]) == 2


@needs_int8
def test_blocks_are_fused_inside_a_model_that_a_trace_misreads():
    class Checked(nn.Sequential):
        def forward(self, x):
            return super().forward(x + 1 if isinstance(x, torch.Tensor) else x)

    model, x = Checked(Block()).eval(), torch.randn(2, 8, 5, 5)
    fast, small = exported_in_int8(model, x)
    fast(x)
    assert "batch_norm" not in calls(fast, x)
    assert error(fast(x), reference(model, small, x)) < 5e-3


@needs_int8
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
    format = data.draw(st.sampled_from([INT8, integer(7)]))
    small = compressed(
        model, quantizer(format, UINT8, scales=sf.scales.min_max())(sf.weights(model)), x
    )
    fast, mostly_padding = sf.export.module(model, small), 2 * padding > dilation * (kernel - 1) + 1
    assert_runs("dense" if mostly_padding else "int8", fast, x)
    assert error(fast(x), reference(model, small, x)) < 1e-4


def test_tied_layers_both_round_their_outputs():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.randn(9, 32)
    model[2].weight = model[0].weight
    where = sf.weights(model)
    tx = sf.chain(
        sf.quantize(where, INT8),
        sf.quantize_activations(where, integer(4), at=("inputs", "outputs")),
    )
    small = compressed(model, tx, x)
    fast = sf.export.module(model, small)
    assert error(fast(x), reference(model, small, x)) < 1e-3


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["w4", "w4 short group", "ternary", "w8", "w8 unsigned"])
def test_many_rows_meet_weights_that_are_decoded_in_pieces(name, bfloat16, monkeypatch):
    monkeypatch.setattr(weight_only, "_CHUNK", 64 * 128)
    monkeypatch.setattr(weight_only, "_BFLOAT16", bfloat16)
    model, x = nn.Linear(100, 200), torch.randn(2, 70, 100)
    small = compressed(model, CHAINS[name][0]("weight"))
    fast = sf.export.module(model, small)
    assert chosen(fast) == {CHAINS[name][1]}
    assert not OPERATORS[CHAINS[name][1]] & set(calls(fast, x))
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


@needs_int8
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_a_convolution_whose_padding_has_a_name_runs_in_int8(padding):
    model = nn.Sequential(nn.Conv2d(4, 8, (3, 5), padding=padding, dilation=(2, 1)))
    x = torch.randn(2, 4, 9, 9)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    fast = sf.export.module(model, small)
    assert error(fast(x), reference(model, small, x)) < 1e-3
    assert chosen(fast) == {"int8"}


@needs_int8
def test_a_layer_with_one_input_keeps_away_from_torchs_int8_product(monkeypatch):
    monkeypatch.setattr(quantized_kernels, "_has_matmul", lambda device: True)
    model, x = nn.Sequential(nn.Linear(1, 8)), torch.randn(4, 1)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    fast = sf.export.module(model, small)
    assert OPERATORS["int8"].intersection(calls(fast, x)) == {"qlinear_pointwise"}
    assert error(fast(x), reference(model, small, x)) < 1e-3


@needs_int8
def test_attention_runs_in_int8_while_its_model_is_still_attached():
    model, x = nn.TransformerEncoderLayer(16, 2, 32), torch.randn(6, 4, 16)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    handle = sf.attach(quantizer(INT8, UINT8)(sf.weights(model)), model, optimizer)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
    assert chosen(sf.export.module(model, handle.finalize())) == {"int8"}
