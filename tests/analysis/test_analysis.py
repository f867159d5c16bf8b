import json
import math

import pytest
import torch
from safetensors import safe_open
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.export.cases import CHAINS, UINT8, cnn, compressed, error, reference
from tests.export.test_huggingface import FORMATS, llama
from tests.support import INT4, MODEL, WEIGHTS, assert_near, assert_same, batch, loss_fn

A = sf.analysis
PARAMS, PAIRS = sf.params(MODEL), [batch(index) for index in range(3)]
INPUTS = [x for x, _ in PAIRS]


def test_layers():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(32, 4)),
        torch.randn(5, 2, 4, 4),
    )
    table = A.layers(
        model, compressed(model, sf.prune("2.weight", 0.75, pattern=sf.patterns.block(4, 1))), x
    )
    assert table.column("flops") == {"0.weight": 2 * 5 * 4 * 144, "2.weight": 2 * 5 * 128}
    assert table["2.weight"]["flops_left"] == 2 * 5 * 32
    keys = "sparsity_of_pruned_layers", "sparsity", "empty_blocks_of_pruned_layers"
    assert [table.summary[key] for key in keys] == [0.75, 96 / 284, 0.75]


@pytest.mark.parametrize("name", ["w4 short group", "90%, w4", "nvfp4", "50%", "w3 blocks"])
def test_bytes_are_those_of_the_file(name, tmp_path):
    model = nn.Linear(96, 21)
    small = compressed(model, CHAINS[name][0]("weight"))
    sf.save(tmp_path / "file", small)
    with safe_open(tmp_path / "file", "pt") as file:
        expected = sum(file.get_tensor(key).nbytes for key in file.keys())  # noqa: SIM118
    assert (
        A.layers(model, small).summary["bytes"]
        == A.checkpoint(tmp_path / "file").summary["bytes"]
        == expected
    )


@pytest.mark.parametrize(
    "name", ["w4", "w3", "one scale", "w8a8 unsigned", "fp8", "nvfp4", "2:4", "2:4, w4"]
)
def test_a_compressed_tensors_folder_shows_its_zeros(name, tmp_path):
    model = llama()
    small = compressed(model, FORMATS[name](sf.weights(model)), architectures.text())
    sf.export.huggingface(model, small, tmp_path)
    found = A.checkpoint(tmp_path).column("sparsity")
    assert {key: found[key] for key in sf.weights(model)} == pytest.approx(
        A.zeros(small, sf.weights(model)).column("sparsity")
    )


def test_a_table_prints_shows_and_saves(tmp_path):
    table = sf.Table({"<b>": {"a": float("nan"), "b": 12345}}, "Title", {"total": 1})
    table.save(tmp_path / "table.json")
    assert json.loads((tmp_path / "table.json").read_text())["rows"] == {
        "<b>": {"a": None, "b": 12345}
    }
    assert "12,345" in str(table)
    assert "&lt;b&gt;" in table._repr_html_()


@pytest.mark.parametrize("axis", [None, 1, -1])
def test_activations_equal_those_of_all_batches_joined(axis):
    model = nn.Conv1d(3, 2, 1)
    batches = [
        torch.randn(rows, 3, 5).relu() * 4**at - at * (at > 1)
        for at, rows in enumerate((4, 40_000, 7))
    ]
    row = A.activations(model, iter(batches), at="inputs", axis=axis, bins=8, samples=6)[
        "weight:input"
    ]
    joined = torch.cat(batches).double()
    rows = joined.view(1, -1) if axis is None else joined.movedim(axis, 0).flatten(1)
    counts = torch.stack([part.histc(8, -row["limit"], row["limit"]) for part in rows])
    expected = {
        "sparsity": (rows == 0).double().mean(1),
        "min": rows.amin(1),
        "max": rows.amax(1),
        "mean": rows.mean(1),
        "deviation": rows.std(1, correction=0),
        "histogram": counts,
    }
    for key, value in expected.items():
        assert_near(torch.tensor(row[key], dtype=torch.float64).view(value.shape), value)
    samples = torch.tensor(row["samples"], dtype=torch.float64).view(len(rows), 6)
    assert all(torch.isin(some, part).all() for some, part in zip(samples, rows, strict=True))


def test_what_is_not_finite_is_counted_apart():
    row = A.activations(
        nn.Linear(4, 1), [torch.tensor([[1, torch.inf, 3, torch.nan]])], at="inputs"
    )["weight:input"]
    assert (row["mean"], row["max"], row["not_finite"], sum(row["histogram"]), row["sparsity"]) == (
        2,
        3,
        2,
        2,
        0,
    )


def test_capture_to_memory_and_to_disk(tmp_path):
    found = A.capture(MODEL, INPUTS, "fc2.weight")
    assert_near(found["fc2.weight:output"], [MODEL(x).detach() for x in INPUTS])
    files = A.capture(MODEL, INPUTS, "fc2.weight", folder=tmp_path)["files"]
    assert_same(sf.load(files[0]), {"fc2.weight": PARAMS["fc2.weight"]})
    assert_same(sf.load(files[3])["fc2.weight:input"], found["fc2.weight:input"][2:])


def test_compare_shows_where_error_enters_and_a_weight_can_be_set():
    small = compressed(
        MODEL, sf.quantize(WEIGHTS, {"fc1.*": sf.formats.integer(8), "*": sf.formats.integer(2)})
    )
    table = A.compare(MODEL, small, INPUTS)
    x = torch.cat(INPUTS)
    assert table.summary["output_error"] == pytest.approx(
        error(reference(MODEL, small, x), MODEL(x).detach()), 1e-4
    )
    assert table["fc2.weight"]["added"] > 20 * table["fc1.weight"]["added"]
    mended = A.set_weight(small, "fc2.weight", PARAMS["fc2.weight"], exactly=True)
    assert A.compare(MODEL, mended, INPUTS).summary["output_error"] < 0.01
    flipped = A.set_weight(small, "fc1.weight", -PARAMS["fc1.weight"])
    assert_same(flipped["fc1.weight"].values, -small["fc1.weight"].values)


def test_pruning_sensitivity_equals_pruning_each_layer():
    estimate, measured = (
        A.pruning_estimate(PARAMS, WEIGHTS, [0, 0.3]),
        A.pruning_loss(loss_fn, PARAMS, WEIGHTS, PAIRS, [0.3]),
    )
    for name in WEIGHTS:
        pruned = sf.oneshot(sf.prune(name, 0.3), PARAMS)[0]
        rise = sum(float(loss_fn(pruned, *pair) - loss_fn(PARAMS, *pair)) for pair in PAIRS) / 3
        assert measured[name]["0.3"] == pytest.approx(rise, abs=1e-6)
        assert estimate[name] == pytest.approx({"0": 0, "0.3": error(pruned[name], PARAMS[name])})
    prunability = [
        A.pruning_estimate({"w": torch.randn(99, 99) ** power}, "w").summary["prunability"]
        for power in (0, 1, 3)
    ]
    assert prunability[0] == pytest.approx(1 / 3, abs=0.01)
    assert prunability == sorted(prunability)


def test_each_layer_alone_and_restored():
    model, x = cnn()
    small = compressed(model, sf.quantize(sf.weights(model), INT4, activations=UINT8), x)
    table, whole = (
        A.quantization_error(model, small, [x]),
        {**sf.params(model), **sf.buffers(model)},
    )
    for name in table:
        for key, tree in (
            ("alone", whole | {name: small[name]}),
            ("restored", small | {name: whole[name]}),
        ):
            assert table[name][key] == pytest.approx(
                error(reference(model, tree, x), model(x).detach()), 1e-3
            )


def test_hessian_traces_are_near_the_exact_ones():
    x, y = PAIRS[0]
    weights = A.hessian_traces(loss_fn, PARAMS, WEIGHTS, PAIRS[:1], probes=600)
    inputs = A.hessian_traces(loss_fn, PARAMS, WEIGHTS, PAIRS[:1], probes=600, activations=True)
    cases = [
        (weights[n], lambda w, n=n: loss_fn(PARAMS | {n: w}, x, y), PARAMS[n]) for n in WEIGHTS
    ]
    for row, fn, point in [*cases, (inputs["fc1.weight"], lambda x: loss_fn(PARAMS, x, y), x)]:
        exact = float(torch.func.hessian(fn)(point).view(point.numel(), -1).trace())
        assert abs(row["trace"] - exact) < 3 * row["error"] < 0.25 * exact


def test_the_range_test_stops_where_descent_diverges():
    table = A.learning_rates(
        lambda p, scale: (scale * p["w"]).square().sum() / 2,
        {"w": torch.ones(1)},
        [torch.tensor(10.0)],
        sf.sgd,
    )
    # Steps on a curvature of 100 grow beyond a rate of 0.02.
    assert 0.02 < [*table.values()][-1]["rate"] < 1
    assert 1e-4 < table.summary["suggested"] < 0.02


@pytest.mark.parametrize("name", architectures.MODELS)
def test_real_architectures(name):
    model, make_batch, forward = architectures.tiny(name)
    given, where = make_batch(8), sf.weights(model)
    small = compressed(model, sf.quantize(where, INT4))
    assert all(A.layers(model, small, given)[key]["flops"] for key in where)
    assert A.compare(model, small, [given]).summary["output_error"] > 0
    assert len(A.activations(model, [given])) == 2 * len(where)
    first = [*where][-1]
    rise = A.pruning_loss(
        lambda p, given: forward(p, given).square().sum(),
        sf.params(model),
        where,
        [(given,)],
        [0.9],
    )
    pruned = sf.oneshot(sf.prune(sf.weights(model, include=first), 0.9), sf.params(model))[0]
    with torch.no_grad():
        expected = forward(pruned, given).square().sum() - rise.summary["loss"]
    assert rise[first]["0.9"] == pytest.approx(float(expected), abs=1e-3)


def test_a_loss_that_would_change_buffers_is_refused_first():
    model, x = cnn()
    before = sf.buffers(model.train())
    for analysis in (A.pruning_loss, A.hessian_traces):
        with pytest.raises(ValueError, match=r"model\.eval"):
            analysis(
                lambda p, x: sf.call(model, p, {}, x)[0].sum(),
                sf.params(model),
                sf.weights(model),
                [x],
            )
    torch.testing.assert_close(sf.buffers(model), before)


class Odd(torch.nn.Module):
    """It fills a cache on its first call, and gives its logits second."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.table = torch.nn.Linear(8, 8), torch.nn.Linear(8, 4), None

    def forward(self, x):
        if self.table is None:
            self.table = torch.ones_like(x) * 2
        features = self.body(x * self.table)
        return {"features": features, "logits": self.head(features)}


def test_a_cache_and_other_outputs_do_not_hide_a_layers_error():
    model, x, tx = Odd(), PAIRS[0][0], sf.quantize("head.weight", INT4)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    found = A.quantization_error(model, small, [x])["head.weight"]["alone"]
    rough = sf.call(model, sf.dense(small), {}, x)[0]["logits"]
    assert found == pytest.approx(error(rough, model(x)["logits"].detach()), 1e-3)


def test_the_rounding_of_an_input_is_error_that_its_layer_adds():
    model, x = Odd(), PAIRS[0][0]
    small = compressed(model, sf.quantize_activations("head.weight", sf.formats.integer(3)), x)
    row = A.compare(model, small, [x])["head.weight"]
    assert row["input_error"] == 0 < row["added"]


def test_overflow_is_an_infinite_error():
    model, x = torch.nn.Linear(2, 1, bias=False), torch.full((1, 2), 1e19)
    model.weight.data = torch.tensor([[1.0, 0.0]])
    table = A.compare(model, {"weight": torch.full((1, 2), 1e30)}, [x])
    assert table.summary["output_error"] == float("inf")


def test_each_weight_of_an_rnn_has_its_flops():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LSTM(4, 8))
    table = A.layers(model, example=torch.randn(5, 3, 4))
    assert table.summary["flops"] == 2 * 15 * (4 * 4 + 32 * 4 + 32 * 8)
    assert table["1.weight_ih_l0"]["flops"] == 2 * 15 * 32 * 4
    assert "weight_ih_l0" in sf.report(model, sf.params(model), batches=[torch.randn(5, 3, 4)]).html


def test_a_capture_leaves_a_file_of_its_name_alone(tmp_path):
    (mine := tmp_path / "weights.safetensors").write_text("mine")
    with pytest.raises(ValueError, match=r"weights\.safetensors"):
        sf.analysis.capture(torch.nn.Linear(2, 2), [torch.ones(1, 2)], folder=tmp_path)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["weights.safetensors", "call-000001.safetensors"])
def test_a_capture_leaves_a_saved_model_alone(name, tmp_path):
    sf.save(tmp_path / name, PARAMS)
    with pytest.raises(ValueError, match=name):
        A.capture(MODEL, INPUTS, folder=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_same(sf.load(tmp_path / name), PARAMS)


def test_a_capture_that_failed_at_once_can_be_run_again(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        A.capture(MODEL, [], folder=tmp_path)
    assert len(A.capture(MODEL, iter(PAIRS), folder=tmp_path)["files"]) == 4


@pytest.mark.parametrize("solver", ["smoothquant", "awq"])
def test_rescaling_is_no_error(solver):
    model, text, int8 = llama(), architectures.text(), sf.formats.integer(8)
    for name, leaf in model.named_parameters():
        if name.endswith(("layernorm.weight", "up_proj.weight")):
            leaf.data[:3] *= 12
    tx = sf.quantize(sf.weights(model), int8, activations=int8 if solver != "awq" else None)
    solved = sf.oneshot(
        tx, sf.params(model), model=model, batches=[text], solver=getattr(sf.solvers, solver)()
    )
    small = sf.finalize(tx, *solved)
    name = "model.layers.0.mlp.down_proj.weight"
    assert error(sf.dense(small)[name], sf.params(model)[name]) > 0.1
    table = A.compare(model, small, [text])
    assert max(table.column("weight_error").values()) < 0.02
    assert max(table.column("input_error").values()) < 0.1
    assert max(table.column("output_error").values()) < 0.1


def test_folding_is_no_error():
    model, x = cnn()
    tx = sf.chain(
        sf.fold_batch_norm(model, x), sf.quantize(sf.weights(model), sf.formats.integer(8))
    )
    small = compressed(model, tx)
    table = A.compare(model, small, [x])
    for key in ("weight_error", "output_error"):
        assert 0 < max(table.column(key).values()) < 0.02
    assert table.summary["output_error"] == pytest.approx(
        error(reference(model, small, x), model(x).detach()), 1e-2
    )


def test_a_scaled_weight_that_nothing_makes_up_for_is_an_error():
    changed = PARAMS | {"fc2.weight": 2 * PARAMS["fc2.weight"]}
    assert A.compare(MODEL, changed, INPUTS)["fc2.weight"]["weight_error"] == pytest.approx(1)


def test_outputs_that_cannot_be_compared_have_no_error_of_zero():
    model = nn.Linear(4, 2)
    other, x = {name: -leaf for name, leaf in sf.params(model).items()}, torch.randn(3, 4)
    assert math.isnan(A.compare(model, other, [x * math.nan]).summary["output_error"])
    model.register_forward_hook(lambda module, args, out: out.argmax(1))
    assert math.isnan(A.compare(model, other, [x]).summary["output_error"])


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout()], ids=["norm", "dropout"])
@pytest.mark.parametrize("passes_buffers", [False, True])
def test_thresholds_are_not_found_in_training_mode(layer, passes_buffers):
    model = nn.Sequential(nn.Linear(4, 4), layer)
    before = sf.buffers(model)

    def loss(params, x):
        return sf.call(model, params, before if passes_buffers else {}, x)[0].square().mean()

    with pytest.raises(ValueError, match=r"model\.eval"):
        A.find_thresholds(loss, sf.params(model), "0.weight", [torch.randn(8, 4)], max_increase=1)
    torch.testing.assert_close(sf.buffers(model), before)


def test_thresholds_need_a_finite_loss():
    pairs = [(x * math.nan, y) for x, y in PAIRS]
    with pytest.raises(ValueError, match="the loss is nan"):
        A.find_thresholds(loss_fn, PARAMS, WEIGHTS, pairs, max_increase=1)


def test_labels_are_left_out_of_a_batch():
    model, x = cnn()
    assert A.fusions(model, [x, torch.arange(len(x))]) == A.fusions(model, x)
    small = compressed(MODEL, sf.quantize(WEIGHTS, INT4))
    assert A.compare(MODEL, small, iter(PAIRS)) == A.compare(MODEL, small, INPUTS)
