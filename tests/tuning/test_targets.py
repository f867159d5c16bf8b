"""Tuning for a runtime, and the formats of activations."""

import warnings

import onnxruntime
import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.tuning import latency
from tests import architectures
from tests.export.cases import INT8, UINT8, error, integer
from tests.support import assert_same

pytestmark = pytest.mark.slow


class Fragile(nn.Module):
    """One feature of `fragile`'s input is so large that eight bits lose the others."""

    def __init__(self):
        super().__init__()
        self.first, self.fragile, self.last = (nn.Linear(32, 32) for _ in range(3))
        with torch.no_grad():
            self.first.weight[0] *= 3000
            self.fragile.weight[:, 0] = 0

    def forward(self, x, shift):
        return {"logits": self.last(self.fragile(self.first(x)).relu()) + shift}


@pytest.fixture
def task():
    model, given = Fragile().eval(), (torch.randn(50, 32), torch.zeros(50, 32))
    wanted = model(*given)["logits"].detach()

    def evaluate(forward):
        return -error(forward(shift=given[1], x=given[0])["logits"], wanted)

    return model, evaluate, [(torch.randn(64, 32), torch.zeros(64, 32)) for _ in range(2)]


def chosen(result):
    return result.trials[result.trials.summary["chosen"]]


def input_format(leaf):
    rounding = getattr(leaf, "activations", {}).get("input")
    return rounding and rounding.format


def test_the_score_is_that_of_the_onnx_file(task, tmp_path):
    model, evaluate, batches = task
    result = sf.tune(model, evaluate, batches=batches, max_drop=0.05, target="onnx")
    sf.export.onnx(model, result.small, batches[0], path := tmp_path / "m.onnx", kernels="integer")
    session = onnxruntime.InferenceSession(path)

    def from_file(**inputs):
        return {
            "logits": torch.tensor(session.run(None, {k: x.numpy() for k, x in inputs.items()})[0])
        }

    assert evaluate(from_file) >= -0.05
    assert chosen(result)["ran_in"] == "onnx"
    tx = sf.recipes.load(result.recipe.to_yaml()).build(model)
    again = sf.oneshot(
        tx, sf.params(model), model=model, batches=batches, solver=result.recipe.solver
    )
    assert_same(sf.dense(sf.finalize(tx, *again)), sf.dense(result.small))


@pytest.mark.parametrize("target", ["module", "onnx", "openvino", "program"])
def test_only_the_fragile_input_stays_in_float(task, target):
    model, evaluate, batches = task
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip({"program": "executorch", "openvino": "openvino"}.get(target, "torch"))
    result = sf.tune(model, evaluate, batches=batches, max_drop=0.05, target=target)
    formats = [input_format(result.small[name]) for name in sf.weights(model)]
    assert formats == [UINT8, None, UINT8]
    assert chosen(result)["score"] >= -0.05
    assert min(chosen(result)["seconds"], result.trials.summary["float_seconds"]) > 0


def test_a_trial_whose_export_fails_is_not_chosen(task, monkeypatch):
    def module(model, small, example):
        is_worse = input_format(small["last.weight"]) is not None
        fast = real(model, small, example)
        return lambda *args, **kwargs: {"logits": fast(*args, **kwargs)["logits"] + is_worse}

    real = sf.export.module
    monkeypatch.setattr(sf.export, "module", module)
    model, evaluate, batches = task
    result = sf.tune(model, evaluate, batches=batches, max_drop=0.05, target="module")
    assert input_format(result.small["last.weight"]) is None
    assert any(row["ran_in"] == "module" and not row["met"] for row in result.trials.values())


def test_sixteen_bits_go_where_eight_are_too_few(task):
    model, evaluate, batches = task
    options = {"formats": [INT8], "activations": [UINT8, integer(16)]}
    small = sf.tune(model, evaluate, batches=batches, max_drop=0.05, **options).small
    assert [input_format(small[name]) for name in sf.weights(model)] == [UINT8, integer(16), UINT8]


def test_a_budget_of_seconds_is_met_by_the_export(task, monkeypatch):
    def by_kernels(run, repeats):  # in place of a clock
        return 3 - 0.6 * list(sf.export.kernels(run.func).column("kernel").values()).count("int8")

    monkeypatch.setattr(latency, "_timed", by_kernels)
    model, evaluate, batches = task
    result = sf.tune(model, evaluate, batches=batches, max_seconds=2, target="module")
    assert (chosen(result)["seconds"], chosen(result)["rounded_inputs"]) == (pytest.approx(1.8), 2)
    assert chosen(result)["score"] >= -0.05


def test_a_search_for_a_target_resumes_and_is_no_other_target_s(task, tmp_path):
    model, evaluate, batches = task
    options = {"batches": batches, "max_drop": 0.05, "checkpoint": tmp_path / "search"}
    first = sf.tune(model, evaluate, **options, target="module")
    assert sf.tune(model, evaluate, **options, target="module").trials == first.trials
    with pytest.raises(ValueError, match="another model, data or budget"):
        sf.tune(model, evaluate, **options, target="onnx")


def test_a_model_of_transformers_keeps_its_kind_of_output():
    model, make_batch, _ = architectures.tiny("bert")
    given = make_batch(7)
    wanted = model(**given).logits.detach()

    def evaluate(forward):
        return -error(forward(given["input_ids"]).logits, wanted)

    result = sf.tune(model, evaluate, batches=[make_batch()], max_drop=0.2, target="onnx")
    assert chosen(result)["rounded_inputs"] > 8


def test_mistakes_are_named(task):
    model, evaluate, batches = task
    with pytest.raises(ValueError, match="target must be"):
        sf.tune(model, evaluate, batches=batches, max_drop=0.1, target="tflite")
    with pytest.raises(ValueError, match=r"'onnx' cannot run 'first.weight': its input is"):
        sf.tune(
            model,
            evaluate,
            batches=batches,
            max_drop=0.1,
            target="onnx",
            activations=[sf.formats.fp8()],
        )
    with pytest.raises(ValueError, match="differ in the model's argument 'shift'"):
        sf.tune(
            model,
            lambda f: f(batches[0][0], 0.0)["logits"].sum(),
            batches=batches,
            max_bits=32,
            target="onnx",
        )
