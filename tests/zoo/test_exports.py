"""Each model of the zoo in every export, on inputs other than the example."""

import onnx
import onnxruntime
import pytest
import torch

import sparsefn as sf
from tests.zoo.models import (
    ZOO,
    applied,
    build,
    called,
    called_on,
    compressed,
    errors,
    flat,
    trained,
)

pytestmark = pytest.mark.slow
INTEGER_OPERATORS = (
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulInteger",
    "ConvInteger",
    "DynamicQuantize",
)
LEAST_INT8 = {"nfnet": 0.25}  # its convolutions compute their weights. Others need half


@pytest.fixture(
    scope="module", params=[(n, how) for n in ZOO for how in ("oneshot", "trained")], ids="-".join
)
def case(request):
    """The model, its tree, its batches, a check of outputs, and how many layers must run in int8."""
    name, how = request.param
    model, batch = build(ZOO[name])
    if how == "trained":
        small, params, buffers = trained(model, batch)
    else:
        small, params, buffers = compressed(model, batch), sf.params(model), sf.buffers(model)

    @torch.no_grad()
    def check(run, sizes):
        given = [batch(rows) for rows in sizes]
        versions = (
            run,
            lambda x: applied(model, small, x),
            lambda x: called_on(params, buffers, model, x)[0],
        )
        found, reference, exact = (
            [torch.cat([x.flatten() for x in same]) for same in zip(*map(one, given), strict=True)]
            for one in versions
        )
        for ours, own in zip(errors(found, exact), errors(reference, exact), strict=True):
            assert ours <= 1.25 * own + 0.002

    return model, small, batch, check, LEAST_INT8.get(name, 0.5) * len(sf.weights(model))


def in_int8(table):
    return sum(
        "int8" in kernel and "weights" not in kernel for kernel in table.column("kernel").values()
    )


def test_module(case):
    model, small, batch, check, least = case
    kernels = sf.export.support("module", model, small).column("kernel")
    # Left to itself, it would find int8 slower at these sizes.
    forced = {name: "int8" for name in kernels if kernels[name] == "int8" or "rnn." in name}
    fast = sf.export.module(model, small, batch(4), kernels=forced)
    check(lambda given: called(fast, given), (1, 7, 16))
    assert in_int8(sf.export.kernels(fast)) >= least


def test_program(case):
    model, small, batch, check, least = case
    program = sf.export.program(model, small, batch(4))
    module = program.module()
    check(lambda given: called(module, given), [4] * 6)
    assert in_int8(sf.export.kernels(program)) >= least


def test_onnx(case, tmp_path):
    model, small, batch, check, least = case
    sf.export.onnx(model, small, batch(4), tmp_path / "model.onnx", kernels="integer")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = (
        str(tmp_path / "optimized.onnx"),
        3,
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    names = [given.name for given in session.get_inputs()]

    def run(given):
        inputs = given if isinstance(given, dict) else dict(zip(names, given, strict=True))
        outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        return flat([torch.from_numpy(output) for output in outputs])

    check(run, (1, 7, 16))
    assert integer_products(onnx.load(tmp_path / "optimized.onnx").graph) >= least


def integer_products(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.g.node]
    own = [node.op_type for node in graph.node if node.op_type.startswith(INTEGER_OPERATORS)]
    own = [kind for kind in own if kind != "DynamicQuantizeLinear"]
    return len(own) + 3 * own.count("DynamicQuantizeLSTM") + sum(map(integer_products, inner))
