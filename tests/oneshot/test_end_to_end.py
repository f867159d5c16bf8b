import dataclasses

import pytest
import torch

import sparsefn as sf
from sparsefn.oneshot import end_to_end
from sparsefn.oneshot.calibration import Blend
from tests.families import tiny

F = sf.formats
TEXT = torch.randint(3, 60, (512, 16), generator=torch.Generator().manual_seed(0))
TEST = torch.randint(3, 60, (32, 16), generator=torch.Generator().manual_seed(1))
TRAINS = dataclasses.replace(sf.solvers.refit("fast"), distills=True)
CHAINS = {
    "integers": lambda weights: sf.quantize(weights, F.integer(2, group=16)),
    "zero points": lambda weights: sf.quantize(weights, F.integer(2, group=16, symmetric=False)),
    "gguf": lambda weights: sf.quantize(weights, F.gguf("Q4_0")),
    "2:4": lambda weights: sf.prune(weights, 0.5, pattern=sf.patterns.n_of_m(2, 4)),
    "both, with inputs": lambda weights: sf.chain(
        sf.prune(weights, 0.5), sf.quantize(weights, F.integer(3), activations=F.integer(8))
    ),
}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(end_to_end, "_STEP", 256)


def compressed(model, chain, solver=TRAINS):
    tx, batches = CHAINS[chain](sf.weights(model)), Blend([], [TEXT])
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    return sf.finalize(tx, *result)


def divergence(model, small):
    found = sf.apply(lambda params: sf.call(model, params, {}, TEST)[0].logits, small)()
    p, q = model(TEST).logits.float().log_softmax(-1), found.float().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean().detach())


def same(first, second):
    first, second = sf.dense(first), sf.dense(second)
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("chain", CHAINS)
def test_it_lowers_the_divergence_and_keeps_codes_and_masks(chain):
    model = tiny("llama", torch.float32)
    before, after = compressed(model, chain, sf.solvers.refit("fast")), compressed(model, chain)
    assert divergence(model, after) < 0.99 * divergence(model, before)
    for name in dict(sf.weights(model)):
        assert before[name].format is None or before[name].values.equal(after[name].values)
        assert before[name].mask is None or before[name].mask.equal(after[name].mask)
        assert not before[name].dense().equal(after[name].dense())


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gemma3"])
def test_other_families_train_in_bfloat16_and_inference_mode(family):
    model = tiny(family)
    with torch.inference_mode():
        before = compressed(model, "integers", sf.solvers.refit("fast"))
        after = compressed(model, "integers")
    assert divergence(model, after) < divergence(model, before)
    assert all(leaf.grad is None for leaf in model.parameters())


def test_training_that_does_harm_is_dropped(monkeypatch):
    monkeypatch.setattr(end_to_end, "_SCALE_RATE", 10.0)
    model = tiny("llama")
    assert same(compressed(model, "gguf"), compressed(model, "gguf", sf.solvers.refit("fast")))


def test_with_too_little_memory_it_says_so_and_keeps_the_solution(monkeypatch, capsys):
    monkeypatch.setattr(end_to_end, "free_bytes", lambda device: 0)
    model = tiny("llama")
    assert same(compressed(model, "2:4"), compressed(model, "2:4", sf.solvers.refit("fast")))
    assert "more memory" in capsys.readouterr().err
