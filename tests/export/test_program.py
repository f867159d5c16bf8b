import collections
import contextlib
import io
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.export.cases import (
    CHAINS,
    INT8,
    UINT8,
    cnn,
    compressed,
    error,
    integer,
    logits,
    mlp,
    quantizer,
    reference,
    whole_graph,
    with_statistics,
)

W8A8 = quantizer(INT8, UINT8)


def exported(model, x, chain=W8A8, **options):
    small = compressed(model, chain(sf.weights(model)), x)
    return sf.export.program(model, small, x, **options), small


def kernels(program):
    return list(sf.export.kernels(program).column("kernel").values())


def assert_keeps_the_bound(found, model, small, x):
    exact = logits(model, x).detach()
    assert error(found, exact) <= 1.25 * error(reference(model, small, x), exact) + 0.002


@contextlib.contextmanager
def executorch():
    with warnings.catch_warnings(action="ignore"):  # it warns of itself, and of torch's internals
        pytest.importorskip("executorch")
        yield


def lowered(program):
    """A function that runs in ExecuTorch, and XNNPACK's operators counted by their operands' types."""
    with executorch():
        from executorch.backends.xnnpack import xnnpack_preprocess
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower
        from executorch.runtime import Runtime

        graphs, serialize = [], xnnpack_preprocess.serialize_xnnpack_binary
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                xnnpack_preprocess,
                "serialize_xnnpack_binary",
                lambda graph, *rest: graphs.append(graph) or serialize(graph, *rest),
            )
            edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        loaded = Runtime.get().load_program(edge.to_executorch().buffer)
        method = loaded.load_method("forward")
    found = collections.Counter()
    for graph in graphs:
        values = [getattr(x.xvalue_union, "tensor_value", x.xvalue_union) for x in graph.xvalues]
        types = {x.id_out: x.datatype.name.removeprefix("xnn_datatype_") for x in values}
        for node in (x.xnode_union for x in graph.xnodes):
            if second := getattr(node, "filter_id", None) or getattr(node, "input2_id", None):
                found[type(node).__name__[3:], types[node.input1_id], types[second]] += 1
    return lambda *inputs, _keep=loaded: method.execute(inputs)[0], found


def mobile():
    """Depthwise layers after ReLU6, hardswish and SiLU, with channels of very different sizes."""
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU6(True)]
    for activation in (nn.Hardswish(True), nn.SiLU(True)):
        layers += [nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.BatchNorm2d(16), nn.ReLU(True)]
        layers += [nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), activation]
    layers += [nn.Conv2d(16, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    return with_statistics(nn.Sequential(*layers)), torch.randn(8, 3, 16, 16)


@pytest.mark.slow
def test_convolutions_and_residual_adds_run_in_int8_in_executorch():
    model, x = cnn()
    program, small = exported(model, x)
    run, operators = lowered(program)
    assert kernels(program) == ["int8"] * 5 + ["dynamic int8"]
    assert operators == {
        ("Conv2d", "qint8", "qcint8"): 5,
        ("Add", "qint8", "qint8"): 2,
        ("FullyConnected", "qdint8", "qcint8"): 1,
    }
    assert_keeps_the_bound(run(x), model, small, x)


@pytest.mark.slow
def test_a_mobile_network_runs_in_int8_in_executorch():
    model, x = mobile()
    program, small = exported(model, x)
    run, operators = lowered(program)
    in_int8 = sum(
        n for (kind, given, _), n in operators.items() if "Conv" in kind and given == "qint8"
    )
    assert in_int8 == kernels(program).count("int8") >= 4
    assert_keeps_the_bound(run(x), model, small, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chain", "names", "types"),
    [
        (W8A8, ["int8", "dynamic int8"], [("qint8", "qcint8"), ("qdint8", "qcint8")]),
        (quantizer(INT8, INT8, dynamic="token"), ["dynamic int8"] * 2, [("qdint8", "qcint8")] * 2),
        (
            quantizer(integer(4, group=32), UINT8, dynamic="token"),
            ["dynamic int4"] * 2,
            [("qdint8", "qbint4")] * 2,
        ),
        (quantizer(sf.formats.nf4()), ["float"] * 2, [("fp32", "fp32")] * 2),
    ],
)
def test_linear_layers_run_in_executorch_as_the_table_says(chain, names, types):
    model, x = mlp()
    program, small = exported(model, x, chain)
    run, operators = lowered(program)
    assert kernels(program) == names
    assert operators == collections.Counter(("FullyConnected", *pair) for pair in types)
    assert_keeps_the_bound(run(x), model, small, x)


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [True, False])
def test_4_bit_groups_with_negative_scales_or_zero_points_run_in_executorch(symmetric):
    (model, x), format = mlp((4, 40)), integer(4, group=32, symmetric=symmetric)
    tx = sf.quantize(sf.weights(model), format, activations=UINT8, dynamic="token")
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    assert (small["0.weight"].grid["scale"] < 0).any() == symmetric
    run, operators = lowered(sf.export.program(model, small, x))
    assert operators["FullyConnected", "qdint8", "qbint4"] == 2
    assert error(run(x), reference(model, small, x)) < 0.015


@pytest.mark.slow
def test_pooling_and_concatenation_between_two_grids_run_in_executorch():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
            self.side, self.join = nn.Conv2d(3, 8, 1), nn.Conv2d(16, 8, 2, 2)
            self.last = nn.Conv2d(8, 2, 1)

        def forward(self, x):
            kept = self.first(x)
            joined = self.join(torch.cat([kept, self.side(x)], 1))
            return self.last(torch.tanh(joined) * torch.tanh(self.down(F.max_pool2d(kept, 2))))

    model, x = Skip().eval(), torch.randn(4, 3, 8, 8)
    program, _ = exported(model, x)
    run, _ = lowered(program)
    assert error(run(x), program.module()(x)) < 0.01


@pytest.mark.slow
def test_free_axes_stay_free_in_executorch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    free = {at: torch.export.Dim(f"axis{at}", min=4 * bool(at), max=32) for at in (0, 2, 3)}
    program, small = exported(model, torch.randn(8, 3, 16, 16), dynamic_shapes=(free,))
    x = torch.randn(3, 3, 9, 20)
    assert kernels(program) == ["int8", "float"]
    for run in (program.module(), lowered(program)[0]):
        assert error(run(x), reference(model, small, x)) < 5e-3


@pytest.mark.parametrize("name", CHAINS)
def test_every_chain_keeps_the_bound(name):
    model, x = mlp()
    program, small = exported(model, x, CHAINS[name][0])
    assert_keeps_the_bound(program.module()(x), model, small, x)


def test_the_program_holds_the_codes_and_scales_of_the_tree_and_no_float_copy():
    model, x = mlp()
    program, small = exported(model, x)
    held = list(program.state_dict.values())
    for leaf in (small["0.weight"], small["2.weight"]):
        for part in (leaf.values, leaf.grid["scale"].flatten()):
            assert any(x.shape == part.shape and x.equal(part) for x in held)
    assert not any(x.is_floating_point() and x.ndim == 2 for x in held)
    steps = {n.args[1] for n in program.graph.nodes if "quantize_per_tensor" in str(n.target)}
    assert steps == {float(small[f"{n}.weight"].activations["input"].grid["scale"]) for n in (0, 2)}


def test_a_saved_program_loads_with_its_table():
    model, x = mlp()
    (program, _), file = exported(model, x), io.BytesIO()
    torch.export.save(program, file)
    with warnings.catch_warnings(action="ignore"):  # of torch's own read-only buffer
        loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert loaded.module()(x).equal(program.module()(x))
    assert sf.export.kernels(loaded) == sf.export.kernels(program)


def test_an_output_is_never_rounded():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 1), nn.Sigmoid()).eval()
    program, _ = exported(model, x := torch.randn(8, 3, 16, 16))
    assert len(program.module()(x).unique()) > 1000


def test_a_layer_whose_rounded_result_would_break_the_bound_stays_in_float():
    class Difference(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)
            self.last = nn.Conv2d(8, 4, 1)
            self.second.bias.data.fill_(300)

        def forward(self, x):
            return self.last(self.second(F.relu(self.first(x))) - 300)

    model, x = Difference().eval(), torch.randn(8, 3, 8, 8)
    program, small = exported(model, x)
    assert kernels(program) == ["int8", "float", "float"]
    assert list(sf.export.kernels(program).column("reason")) == ["second.weight"]
    x = torch.randn_like(x)
    assert_keeps_the_bound(program.module()(x), model, small, x)


def test_tiny_weights_keep_their_bias():
    model, x = mlp()
    model[0].weight.data[:9] *= 1e-9
    model[0].bias.data[:9] = 1.5
    program, small = exported(model, x)
    held = {key.rpartition("_")[2]: x for key, x in program.state_dict.items() if "0_weight" in key}
    step = small["0.weight"].activations["input"].grid["scale"]
    assert (held["bias"] / held["scale"] / step).abs().max() < 2**30


@pytest.mark.parametrize("format", [UINT8, integer(4)])
def test_rounding_at_other_sites(format):
    model, x = cnn()
    program, small = exported(model, x, whole_graph(format))
    assert_keeps_the_bound(program.module()(x), model, small, x)


def test_a_model_that_computes_something_else_when_it_is_traced_is_refused():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (5 if torch.compiler.is_exporting() else 1)

    model = Noisy(8, 8)
    with pytest.raises(ValueError, match=r"does not compute what sf\.apply does"):
        exported(model, torch.randn(4, 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.MODELS)
def test_real_architectures(name):
    model, make_batch, _ = architectures.tiny(name)
    program, small = exported(model.eval(), batch := make_batch(8))
    assert set(kernels(program)) > {"float"} or "float" not in kernels(program)
    assert_keeps_the_bound(logits(program.module(), batch), model, small, batch)


@pytest.mark.slow
def test_a_recurrent_layer_takes_dynamic_int8():
    model, x = nn.GRU(16, 16, batch_first=True), torch.randn(2, 3, 16)
    program, _ = exported(model, x, quantizer(INT8, UINT8, dynamic="tensor"))
    run, operators = lowered(program)
    assert kernels(program) == ["dynamic int8"] * 2
    assert operators["FullyConnected", "qdint8", "qcint8"] == 4
    assert error(run(x), model(x)[0].detach()) < 0.02


def test_support_gives_the_best_kernel_of_each_layer():
    model, x = mlp()
    small = compressed(model, CHAINS["w4a8"][0](sf.weights(model)), x)
    assert set(sf.export.support("program", model, small).column("kernel").values()) == {
        "dynamic int4"
    }
    assert list(sf.export.support("program")) == ["int8", "dynamic int8", "dynamic int4", "float"]


@pytest.mark.slow
def test_it_needs_neither_executorch_nor_torchao():
    code = """if True:
        import sys; sys.modules.update(executorch=None, torchao=None)
        import torch, sparsefn as sf
        model, int8 = torch.nn.Linear(8, 8), sf.formats.integer(8)
        tx = sf.quantize(sf.weights(model), int8, activations=int8, dynamic="token")
        small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
        sf.export.program(model, small, torch.ones(2, 8))
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_code_that_branches_on_its_data_is_refused_with_the_fix():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(ValueError, match=r"cannot trace this Branching.*export the part before"):
        exported(Branching(8, 8), torch.randn(4, 8))


@pytest.mark.slow
def test_a_layer_that_runs_once_on_each_kernel_loads_in_executorch():
    layer = nn.Linear(32, 32)
    model, x = nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(32, 8)).eval(), torch.randn(64, 32)
    program, small = exported(model, x)
    assert kernels(program)[0] == "dynamic int8, int8"
    assert_keeps_the_bound(lowered(program)[0](x), model, small, x)
