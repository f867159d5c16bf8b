"""The families of language models in the targets other than a folder."""

import onnxruntime
import pytest
import torch

import sparsefn as sf
from tests.export.cases import error
from tests.families import FAMILIES, IDS, applied, tiny

# These keep a recurrent state, for which the signature of a KV cache has no place.
RECURRENT = ("qwen3_next", "qwen3_5", "qwen3_5_vision", "mamba", "jamba")


def compressed(model):
    tx = sf.export.scheme(model).tx
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))


def assert_adds_little(found, model, small):
    with torch.no_grad():
        exact, shipped = model(IDS).logits, applied(model, small, IDS).logits
    assert 0.5 * error(shipped, exact) < error(found, exact) < 1.25 * error(shipped, exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_as_a_module(family):
    model = tiny(family)
    small = compressed(model)
    with torch.no_grad():
        assert_adds_little(sf.export.module(model, small, IDS)(IDS).logits, model, small)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in RECURRENT])
def test_each_family_decodes_from_its_cache_in_onnx(family, tmp_path):
    depth = {"num_hidden_layers": 1}
    if family.startswith(("gemma", "gpt_oss")):
        depth["layer_types"] = ["sliding_attention"]
    model = tiny(family, **depth, **({"first_k_dense_replace": 0} if "deepseek" in family else {}))
    small = compressed(model)
    sf.export.onnx(model, small, {"input_ids": IDS}, tmp_path / "m.onnx", cache=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    past = {
        one.name: torch.zeros(2, one.shape[1], 0, one.shape[3]).numpy()
        for one in session.get_inputs()
        if one.name.startswith("past")
    }
    found = []
    for start, end in ((0, 20), (20, 24)):
        fresh = {
            "input_ids": IDS[:, start:end],
            "attention_mask": torch.ones(2, end, dtype=torch.int64),
            "position_ids": torch.arange(start, end).repeat(2, 1),
        }
        logits, *present = session.run(None, {n: x.numpy() for n, x in fresh.items()} | past)
        past = dict(zip(past, present, strict=True))
        found.append(torch.from_numpy(logits))
    assert_adds_little(torch.cat(found, 1), model, small)


@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_state_is_refused_as_a_cache(family, tmp_path):
    model = tiny(family)
    with pytest.raises(ValueError, match="keeps another state than keys and values"):
        sf.export.onnx(
            model, compressed(model), {"input_ids": IDS}, tmp_path / "m.onnx", cache=True
        )
