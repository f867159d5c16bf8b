"""An ONNX export is run before it is named, and says what the runtime made of each layer."""

import collections
import dataclasses

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from sparsefn.export.onnx import checking, choosing, saturation
from sparsefn.export.onnx import file as onnx_file
from tests.export.cases import INT8, UINT8, compressed, error, quantizer, reference, with_statistics
from tests.export.test_onnx import operators, run, session

slow = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


def w8a8(model, x):
    return compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)


def within_bound(found, model, small, x):
    with torch.no_grad():
        exact = model(x)
    return error(found, exact) <= 1.25 * error(reference(model, small, x), exact) + 0.002


def shapes(path):
    return {given.name: given.shape for given in session(path).get_inputs()}


class Inverted(nn.Module):
    """MobileNet's block, with channels of very different sizes and a squeeze and excitation."""

    def __init__(self, activation):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.expand = nn.Sequential(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), activation())
        self.depthwise = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32), activation()
        )
        self.gate, self.project, self.head = (
            nn.Conv2d(32, 32, 1),
            nn.Conv2d(32, 8, 1),
            nn.Conv2d(8, 6, 1, 2),
        )
        with_statistics(self)
        self.expand[1].weight.data *= torch.logspace(-1, 0.7, 32)

    def forward(self, x):
        x = self.stem(x)
        wide = self.depthwise(self.expand(x))
        wide = wide * self.gate(wide.mean((2, 3), keepdim=True)).sigmoid()
        return self.head(x + self.project(wide))


@slow
@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish, nn.SiLU])
def test_the_table_lists_the_integer_operators_of_the_optimized_graph(activation, path):
    model, x = Inverted(activation).eval(), torch.randn(16, 3, 12, 12)
    small = w8a8(model, x)
    table = sf.export.onnx(model, small, x, path)
    other = torch.randn(5, 3, 9, 14)
    assert within_bound(run(path, other), model, small, other)
    listed, found = (
        collections.Counter(table.column("operator").values()),
        operators(f"{path}.optimized"),
    )
    assert listed == {name: found[name] for name in listed}
    assert table["depthwise.0.weight"]["operator"] == "QLinearConv"
    floats = [name for name, kernel in table.column("kernel").items() if kernel == "float"]
    assert found["Conv"] + found["FusedConv"] == len(floats)
    assert table.column("kernel") == sf.export.support("onnx", model, small).column("kernel")


@slow
@pytest.mark.parametrize(
    ("head", "operator"),
    [((8, 1, 1), "MatMulIntegerToFloat"), ((8, 3, 1), "ConvInteger"), ((8, 3, 8), None)],
)
def test_a_small_output_beside_large_ones_is_not_rounded(head, operator, path):
    outputs, size, groups = head
    last = nn.Conv2d(8, outputs, size, groups=groups)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), last).eval(), torch.randn(8, 3, 12, 12)
    last.weight.data[1:] *= 500
    small = w8a8(model, x)
    row = sf.export.onnx(model, small, x, path)["2.weight"]
    assert row.get("operator") == operator
    assert operator or "model's output" in row["reason"]
    assert error(run(path, x)[:, 0], reference(model, small, x)[:, 0]) < 0.02


@slow
def test_a_range_that_has_gone_stale_does_not_clip(path):
    layers = nn.Conv2d(8, 8, 3, groups=8), nn.Tanh(), nn.Conv2d(8, 8, 1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(8, 8, 10, 10)
    small = w8a8(model, x)
    leaf = small["0.weight"]
    small["0.weight"] = dataclasses.replace(leaf, output_range=leaf.output_range / 10)
    table = sf.export.onnx(model, small, x, path)
    assert table["0.weight"]["operator"] == "QLinearConv"
    assert within_bound(run(path, x), model, small, x)


@slow
def test_only_the_layer_to_blame_gets_a_more_exact_kernel(path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).eval()
    model[1].bias.data[0], model[2].weight.data[:, 0] = 3000, 0  # a huge feature that nothing reads
    small, x = compressed(model, quantizer(INT8)(sf.weights(model))), torch.randn(32, 64)
    table = sf.export.onnx(model, small, x, path)
    reasons = table.column("reason")
    assert set(reasons) == {"0.weight", "2.weight"}
    assert "model's input" in reasons["0.weight"]
    assert reasons["2.weight"] == choosing.INACCURATE
    assert within_bound(run(path, x), model, small, x)


class Mistraced(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_exporting()


@slow
def test_a_file_that_stays_wrong_is_refused_and_not_written(path, tmp_path):
    model, x = Mistraced(16, 16), torch.randn(8, 16)
    with pytest.raises(
        ValueError, match=r"does not compute what sf\.apply does: its output 'output'"
    ):
        sf.export.onnx(model, w8a8(model, x), x, path)
    assert not list(tmp_path.iterdir())


@slow
def test_the_check_runs_on_the_batches_that_are_given(path):
    model = nn.Sequential(nn.ReLU(), nn.Linear(64, 16)).eval()
    model[1].weight.data[:, 0] = 0
    small, real = compressed(model, quantizer(INT8)(sf.weights(model))), torch.randn(40, 64)
    real[:, 0] = 1e4
    loader = torch.utils.data.DataLoader([(row, 0) for row in real], 16)
    sf.export.onnx(model, small, torch.randn(2, 64), path, batches=loader)
    assert within_bound(run(path, real), model, small, real)


class PadsOddSizes(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 0, 1, 0), value=5.0) if x.shape[2] % 2 else x)


@slow
def test_an_axis_whose_size_steers_the_code_is_fixed_or_refused(path):
    model, x = PadsOddSizes(3, 4, 3), torch.randn(2, 3, 8, 8)
    table = sf.export.onnx(model, sf.params(model), x, path)
    assert shapes(path) == {"x": ["batch", 3, 8, 8]}
    assert "height" in table.summary["fixed_axes"]
    with pytest.raises(ValueError, match="the axis 'rows' of 'x' cannot be free"):
        sf.export.onnx(model, sf.params(model), x, path, axes={"x": {2: "rows"}})


@slow
def test_names_axes_and_opset_are_the_users(path):
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    names = {"input_names": ["image"], "output_names": ["map"]}
    sf.export.onnx(model, w8a8(model, x), x, path, **names, axes={"image": {-1: "w"}}, opset=18)
    assert shapes(path) == {"image": [2, 3, 8, "w"]}
    assert [output.name for output in session(path).get_outputs()] == ["map"]
    assert {x.domain: x.version for x in onnx.load(path).opset_import}[""] == 18
    assert run(path, torch.randn(2, 3, 8, 11)).shape == (2, 4, 6, 9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runtime": "coreml"}, "runtime must be one of"),
        ({"kernels": "int4"}, "kernels must be one of"),
        ({"opset": 13}, "opset must be from 18"),
        ({"input_names": ["a", "b"]}, "input_names must have"),
        ({"output_names": ["input"]}, "both an input and an output"),
        ({"axes": {"x": {0: "n"}}}, "the inputs are 'input'"),
        ({"axes": {"input": {2: "n"}}}, "some of its 2 axes"),
        ({"batches": []}, "batches is empty"),
        ({"cache": True}, "a model of transformers"),
    ],
)
def test_a_bad_option_is_refused(options, words, path):
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError, match=words):
        sf.export.onnx(model, sf.params(model), torch.ones(2, 4), path, **options)


@slow
@pytest.mark.parametrize(("share", "kernel"), [(0.5, "float"), (0.99, "QDQ")])
def test_float_kernels_are_taken_only_if_they_are_clearly_faster(share, kernel, path, monkeypatch):
    monkeypatch.setattr(choosing, "_timings", lambda sessions, _: [1.0, share][: len(sessions)])
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(32, 256)
    small = w8a8(model, x)
    table = sf.export.onnx(model, small, x, path)
    assert set(table.column("kernel").values()) == {kernel}
    assert within_bound(run(path, x), model, small, x)
    assert operators(f"{path}.optimized")["QGemm"] == 2 * (kernel == "QDQ")
    assert onnx.load(path).ByteSize() < 1.2 * 2 * 256**2  # the codes, in either case


@slow
def test_a_model_too_large_to_run_is_read_back(path, monkeypatch):
    monkeypatch.setattr(checking, "_COPIES", 2**50)
    model, x = nn.Linear(32, 32), torch.randn(8, 32)
    small = w8a8(model, x)
    assert "tensor by tensor" in sf.export.onnx(model, small, x, path).summary["checked"]
    assert within_bound(run(path, x), model, small, x)


@pytest.mark.parametrize("shape", [(40, 16), (40, 6, 3, 3), (40, 3, 3, 3)])
def test_narrowed_codes_cannot_saturate_where_many_are_large(shape):
    codes = torch.randint(-40, 128, shape) * torch.tensor([1, -1]).repeat(20).view(
        -1, *[1] * (len(shape) - 1)
    )
    factors = saturation.narrowing(codes.to(torch.int8), 0, 255)
    rows = (codes.movedim(1, -1).flatten(1) * factors[:, None]).round()
    for row in rows.tolist():
        assert all(abs(255 * (a + b)) < 2**15 for a, b in zip(row[::2], row[1::2], strict=False))
    assert saturation.narrowing((codes // 2).to(torch.int8), 0, 255) is None


@slow
@pytest.mark.parametrize("saturates", [True, False])
def test_each_kind_of_cpu_folds_the_file_into_its_own_weights(saturates, path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_SMALL", 0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 4, 1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(16, 3, 8, 8)
    small = w8a8(model, x)
    sf.export.onnx(model, small, x, path)
    file = onnx.load(path)
    probe = {t.name: t for t in file.graph.initializer if t.name.startswith("saturation/")}
    probe["saturation/weights"].raw_data = bytes(16)
    probe["saturation/sum"].raw_data = bytes([saturates, 0, 0, 0])
    onnx.save(file, path)
    session(path)
    graph = onnx.load(f"{path}.optimized", "protobuf").graph
    stored = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in graph.initializer}
    first, second = (stored[node.input[3]] for node in graph.node if node.op_type == "QLinearConv")
    assert first.dtype == (torch.uint8 if saturates else torch.int8)
    assert second.equal(small["2.weight"].values) != saturates


@slow
def test_openvino_runs_the_convolutions_in_int8(path):
    openvino = pytest.importorskip("openvino")
    model, x = Inverted(nn.SiLU).eval(), torch.randn(16, 3, 12, 12)
    small = w8a8(model, x)
    table = sf.export.onnx(model, small, x, path, runtime="openvino")
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert within_bound(torch.tensor(compiled(x.numpy())[0]), model, small, x)
    kinds = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kinds = [(x["layerType"].astype(str), x["runtimePrecision"].astype(str)) for x in kinds]
    assert kinds.count(("Convolution", "u8")) == len(table.column("operator")) >= 4


@slow
@pytest.mark.parametrize("inputs", [INT8, UINT8])
def test_a_file_for_tensorrt_has_no_zero_points_and_no_negative_scales(inputs, path):
    model, x = Inverted(nn.ReLU).eval(), torch.randn(16, 3, 12, 12)
    small = compressed(model, quantizer(INT8, inputs)(sf.weights(model)), x)
    table = sf.export.onnx(model, small, x, path, runtime="tensorrt")
    assert table.column("kernel") == sf.export.support("onnx", model, small).column("kernel")
    graph = onnx.load(path).graph
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    assert not any(
        node.domain or "Integer" in node.op_type or node.op_type == "If" for node in graph.node
    )
    grids = [node.input[1:] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(grids) >= 12
    for scale, zero in grids:
        assert (stored[scale] > 0).all()
        assert stored[zero].dtype == "int8"
        assert not stored[zero].any()
    options = session(path).get_session_options()
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    unfused = type(session(path))(path, options)
    assert within_bound(torch.tensor(unfused.run(None, {"x": x.numpy()})[0]), model, small, x)


@slow
def test_a_detector_keeps_its_non_maximum_suppression(path):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors, score_thresh=0.5)
    scores = model.eval().head.classification_head
    for leaf in scores.parameters():
        leaf.data.normal_(0, 0.15)
    images = torch.rand(4, 3, 32, 32)
    small = w8a8(model, ([*images],))
    table = sf.export.onnx(model, small, ([images[0]],), path)
    assert b"NonMaxSuppression" in onnx.load(path).SerializeToString()
    assert table["backbone.0.weight"]["operator"] == "QLinearConv"
    for image in (images[1], torch.rand(3, 40, 24)):
        found = session(path).run(["output_0.scores"], {"images.0": image.numpy()})[0]
        assert found.max() == pytest.approx(
            float(model([image])[0]["scores"].max().detach()), abs=0.02
        )


@slow
def test_a_branch_on_values_is_refused(path):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model = Branching(4, 4)
    with pytest.raises(ValueError, match=r"cannot trace this Branching: .*data-dependent"):
        sf.export.onnx(model, sf.params(model), torch.ones(2, 4), path)


@slow
def test_a_squeezed_batch_of_one_is_fixed_and_stays_in_int8(path):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x.squeeze())

    model, x = Squeezing(32, 32), torch.randn(1, 6, 32)
    small = w8a8(model, x)
    assert sf.export.onnx(model, small, x, path)["weight"]["operator"]
    assert within_bound(run(path, x), model, small, x)


@slow
def test_a_graph_of_fixed_sizes_stays_in_int8(path):
    model, x = nn.Linear(32, 32), torch.randn(2, 6, 32)
    sf.export.onnx(model, w8a8(model, x), x, path, axes={})
    assert shapes(path) == {"input": [2, 6, 32]}
    assert operators(f"{path}.optimized")["MatMulIntegerToFloat"] == 1


@slow
def test_an_argument_may_have_the_name_of_an_operator(path):
    class Table(nn.Linear):
        def forward(self, cat):
            return super().forward(torch.cat([cat, cat.relu()], 1))

    model, x = nn.Sequential(Table(16, 4)), torch.randn(64, 8)
    small = w8a8(model, x)
    sf.export.onnx(model, small, x, path, input_names=["cat"])
    assert list(shapes(path)) == ["cat"]
    assert within_bound(run(path, x), model, small, x)


@slow
def test_attention_that_is_traced_on_one_sample_takes_any_number(path):
    model, x = nn.TransformerEncoderLayer(16, 2, 32).eval(), torch.randn(6, 20, 16)
    small = w8a8(model, x)
    assert "fixed_axes" not in sf.export.onnx(model, small, x[:, :1], path).summary
    assert within_bound(run(path, x), model, small, x)
