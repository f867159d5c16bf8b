import dataclasses

import pytest
import safetensors.torch
import torch

import sparsefn as sf
from sparsefn.models import huggingface
from sparsefn.oneshot import decoding, self_generation
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.self_generation import blended, own_text
from tests.cli.folders import ASSISTANT, BOS, END, USER, logits, tokenizer
from tests.families import FAMILIES, IDS, OTHER_FAMILIES, applied, tiny

INT4 = sf.formats.integer(4)


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(decoding, "fastest_dtype", lambda dtype, device: torch.float32)


def text_of(model, tokens=64, seed=0, *args):
    return torch.cat(own_text(Calibration.of(model, None, {}), tokens, seed, *args))


def compressed(model, link=None, **options):
    link = link or sf.quantize(sf.weights(model), INT4)
    return sf.finalize(link, *sf.oneshot(link, sf.params(model), model=model, **options))


def same(first, second):
    first, second = sf.dense(first), sf.dense(second)
    return all(torch.equal(first[name], second[name]) for name in first)


def distance(model, small, ids):
    with torch.no_grad():
        return (applied(model, small, ids).logits - model(ids).logits).norm()


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_each_token_is_what_the_model_predicts_with_no_cache(family, exact):
    model = tiny(family, torch.float32)
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, args, out: out * 1e5)  # so that it is sure of each token
    if hasattr(config := huggingface.text_config(model), "final_logit_softcapping"):
        config.final_logit_softcapping = None
    generator, text = torch.get_rng_state(), text_of(model, 36)
    assert torch.equal(torch.get_rng_state(), generator)
    scores = logits(model, text)[:, 1:-1]
    scores[..., sorted(huggingface.placeholder_tokens(model))] = -torch.inf
    assert torch.equal(scores.argmax(2), text[:, 2:])


def test_tokens_are_drawn_by_their_probabilities():
    chances = torch.rand(700).square()
    draws = (torch.arange(7000) + 0.5) / 7000
    drawn = decoding._sampled(chances.log().repeat(7000, 1), draws, torch.tensor(True), [3], [5])
    chances[[3, 5]] = 0
    counts = torch.tensor(drawn).bincount(minlength=700)
    assert (counts - 7000 * chances / chances.sum()).abs().max() < 1.01


def test_the_cache_grows_in_place():
    model, addresses = tiny("llama"), []
    model.register_forward_hook(
        lambda _, args, out: addresses.append(out.past_key_values.layers[0].keys.data_ptr())
    )
    text_of(model)
    assert len(addresses) > 9
    assert len(set(addresses[1:])) == 1


def test_a_model_with_a_template_writes_plain_texts_and_chats(exact, monkeypatch):
    model = tiny("llama", torch.float32)
    text = text_of(model, 400, 0, tokenizer())
    chats = [row for row in text.tolist() if row[1] == USER]
    assert (text[:, 0] == BOS).all()
    assert 0 < len(chats) < len(text) / 2
    assert all(row[row.index(END) + 1] == ASSISTANT for row in chats)
    monkeypatch.setattr(decoding, "_MOST_ROWS", 3)
    assert torch.equal(text_of(model, 400, 0, tokenizer()), text)
    assert not torch.equal(text_of(model, 400, 1, tokenizer()), text)


def test_the_tokenizer_is_found_with_the_files_of_the_model(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = type(tiny("llama")).from_pretrained(tmp_path)
    assert torch.equal(text_of(model), text_of(tiny("llama").to(model.dtype)))
    tokenizer().save_pretrained(tmp_path)
    assert torch.equal(text_of(model), text_of(model, 64, 0, tokenizer()))


def test_a_state_space_model_takes_one_token_at_each_step():
    model, lengths = tiny("mamba"), set()
    model.backbone.embeddings.register_forward_pre_hook(
        lambda _, args: lengths.add(args[0].shape[1])
    )
    text_of(model)
    assert lengths == {1}


def test_a_tokenizer_with_more_tokens_than_the_model_serves():
    larger = tokenizer("{% for m in messages %}w50 {{ m.content }} {% endfor %}")
    assert text_of(tiny("llama", vocab_size=20), 400, 0, larger).max() < 20


def test_texts_fit_a_short_context():
    assert text_of(tiny("gpt2", n_positions=6)).shape == (11, 6)


@pytest.mark.parametrize(("given", "own"), [(0, 1536), (32, 512), (2048, 1024), (8192, 2048)])
def test_the_amount_follows_the_users_between_a_floor_and_a_cap(given, own, monkeypatch):
    monkeypatch.setattr(self_generation, "_PLENTY", 4096)
    batches = [torch.full((given // 32, 32), 20)] if given else None
    data = blended(Calibration.of(tiny("llama"), batches, {}), 0.5, 0)
    assert own <= sum(map(torch.numel, data.blend.own)) < 1.1 * own
    assert len(data.given) == bool(given)


def test_with_no_data_a_model_does_better_than_rounding():
    model = tiny("llama", torch.float32)
    link, test = sf.quantize(sf.weights(model), INT4), text_of(model, 400, 7)
    rounded = sf.finalize(link, *sf.oneshot(link, sf.params(model)))
    assert distance(model, compressed(model), test) < 0.8 * distance(model, rounded, test)


def test_the_blend_holds_on_tokens_that_the_user_did_not_give():
    model, test = tiny("llama", torch.float32), torch.arange(64, 96).view(2, 16)
    alone = dataclasses.replace(sf.solvers.refit(), generates=0)
    ours, plain = (compressed(model, batches=[IDS], solver=one) for one in (None, alone))
    assert distance(model, ours, test) < 0.9 * distance(model, plain, test)


def test_a_finished_blend_is_reused_and_a_classic_solver_keeps_to_the_batches(monkeypatch):
    model, gptq = tiny("llama", torch.float32), sf.solvers.gptq()
    blend = blended(Calibration.of(model, [IDS], {}), sf.solvers.refit().generates, 0).blend
    wanted = compressed(model, batches=[IDS])
    monkeypatch.delattr(self_generation, "own_text")
    assert same(compressed(model, batches=blend), wanted)
    assert same(*(compressed(model, batches=one, solver=gptq) for one in (blend, [IDS])))


def test_a_model_that_cannot_write_needs_batches(capsys):
    model = tiny("llama", torch.float32)

    def refuse(_, args, kwargs):
        if kwargs.get("use_cache"):
            raise RuntimeError("no cache here")

    model.register_forward_pre_hook(refuse, with_kwargs=True)
    with pytest.raises(ValueError, match="cannot write calibration text: no cache here"):
        compressed(model)
    alone = dataclasses.replace(sf.solvers.refit(), generates=0)
    assert same(compressed(model, batches=[IDS]), compressed(model, batches=[IDS], solver=alone))
    assert "on the batches alone" in capsys.readouterr().err


@pytest.mark.parametrize("batches", [None, [IDS]], ids=["no data", "data"])
def test_a_streamed_model_writes_the_same_text(batches, tmp_path):
    model, solver = tiny("llama", torch.float32), sf.solvers.refit()
    safetensors.torch.save_model(model, file := str(tmp_path / "dense.safetensors"))
    with sf.without_weights():
        empty = type(model)(model.config)
    link = sf.quantize(sf.weights(model), INT4)
    sf.oneshot_checkpoint(link, empty, file, tmp_path / "small", batches=batches, solver=solver)
    assert same(compressed(model, batches=batches), sf.load(tmp_path / "small"))


def test_a_tower_is_solved_on_the_pictures_beside_text_that_has_none():
    model = tiny("llava", torch.float32)
    ids = torch.cat([torch.full((8, 4), 10), IDS.view(8, 6)], 1)
    batch = {"input_ids": ids, "pixel_values": torch.randn(8, 3, 28, 28)}
    link = sf.quantize(sf.weights(model, exclude="*vision_tower*"), INT4)
    alone = dataclasses.replace(sf.solvers.refit(), generates=0)
    ours, plain = (compressed(model, link, batches=[batch], solver=one) for one in (None, alone))
    projector, layer = (
        "model.multi_modal_projector.linear_1",
        "model.language_model.layers.0.mlp.up_proj",
    )
    assert same(*({"w": one[f"{projector}.weight"]} for one in (ours, plain)))
    assert not same(*({"w": one[f"{layer}.weight"]} for one in (ours, plain)))


def test_activations_are_calibrated_on_the_blend():
    model, int8 = tiny("llama", torch.float32, num_hidden_layers=1), sf.formats.integer(8)
    link, batch = (
        sf.quantize_activations(sf.weights(model), int8),
        torch.full((1, 8), 20),
    )
    blend = blended(Calibration.of(model, [batch], {}), 0.5, 0).blend
    ours, listed, narrow = (
        distance(model, compressed(model, link, **options), IDS)
        for options in (
            {"batches": [batch]},
            {"batches": list(blend), "solver": sf.solvers.nearest()},
            {"batches": [batch], "solver": sf.solvers.nearest()},
        )
    )
    assert ours == listed < narrow
