from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import sparsefn as sf
from sparsefn.cli import quality
from sparsefn.cli.main import main
from tests.cli.folders import BOS, logits, saved, words
from tests.families import tiny

TOKENS = torch.randint(13, 96, (40,), generator=torch.Generator().manual_seed(0))
ROWS = [F.pad(part, (1, 0), value=BOS)[None] for part in TOKENS.split(15)]


def by_formula(dense, small):
    p, q = (torch.cat([run(ids)[0, :-1] for ids in ROWS]).double() for run in (dense, small))
    return {
        "tokens": 40,
        "dense_perplexity": float(F.cross_entropy(p, TOKENS).exp()),
        "perplexity": float(F.cross_entropy(q, TOKENS).exp()),
        "kl": float((p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1).mean()),
        "top_token_agreement": float((p.argmax(1) == q.argmax(1)).double().mean()),
    }


@pytest.fixture
def made(command):
    """A model that caps its logits, and its figures with 4-bit weights and 8-bit inputs."""
    model = saved("gemma2", dtype=torch.float32, final_logit_softcapping=0.3)
    Path("a.txt").write_text(words(TOKENS))
    tx = sf.export.scheme(model, "W4A8").tx
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    sf.save("small.safetensors", small)
    sf.export.huggingface(model, small, "small", check="tensors")
    applied = sf.apply(lambda params, ids: sf.call(model, params, {}, ids)[0].logits, small)
    with torch.no_grad():
        return by_formula(lambda ids: logits(model, ids), applied)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--no-stream", "--stream"])
@pytest.mark.parametrize("small", ["small", "small.safetensors"])
def test_the_figures_are_those_of_their_formulas(small, how, made, command):
    rows = command(f"evaluate model {small} --data a.txt --data text.txt --length 16 {how}")["rows"]
    assert list(rows) == ["a.txt", "text.txt"]
    assert rows["text.txt"]["tokens"] == 32 * 15
    # transformers rounds inputs to a slightly different grid.
    is_loaders = (small, how) == ("small", "--no-stream")
    assert rows["a.txt"] == pytest.approx(made, rel=0.1 if is_loaders else 1e-3)


def test_a_large_vocabulary_goes_through_the_head_in_parts(monkeypatch):
    dense, small = (tiny("gemma2", torch.float32, final_logit_softcapping=c) for c in (0.3, 0.2))
    wanted = by_formula(lambda ids: logits(dense, ids), lambda ids: logits(small, ids))
    monkeypatch.setattr(quality, "_MOST_LOGITS", 5 * 96)
    lengths = []
    dense.lm_head.register_forward_hook(lambda *call: lengths.append(call[2].shape[1]))
    tally = quality.compare_loaded(*map(quality.Predictor.of, (dense, small)), ROWS, "Testing")
    assert max(lengths) == 5
    assert tally.row() == pytest.approx(wanted, rel=1e-3)


def test_with_no_data_a_model_is_tested_on_its_own_text(command):
    saved("llama")
    (name, row), *_ = command("evaluate model model --length 8 --samples 8")["rows"].items()
    assert name == "the model's own text"
    assert (row["tokens"], row["kl"], row["top_token_agreement"]) == (14, 0, 1)


def test_what_was_made_from_another_model_is_refused(command, capsys):
    saved("llama")
    sf.save("other.safetensors", sf.params(tiny("llama", hidden_size=64)))
    saved("llama", "wide", vocab_size=128)
    for small, message in (("other.safetensors", "is not made from model"), ("wide", "96 tokens")):
        assert main(["evaluate", "model", small, "--data", "text.txt"]) == 1
        assert message in capsys.readouterr().err
