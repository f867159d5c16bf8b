import torch

import sparsefn as sf
from tests.families import applied, tiny
from tests.support import assert_same

TABLE = "model.embed_tokens.weight"


def lopsided():
    """Its head's inputs share one large direction, as those of trained models do."""
    model = tiny("qwen2", torch.float32, num_hidden_layers=1, hidden_size=64)
    model.model.layers[0].self_attn.v_proj.bias.data.normal_()
    return model


def test_a_tied_embedding_is_solved_as_the_head():
    model, (ids, others) = lopsided(), torch.randint(96, (2, 8, 32))
    tx = sf.quantize(
        sf.weights(model, TABLE), sf.formats.integer(4), scales=sf.scales.least_squares()
    )

    def error(**options):
        small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **options))
        return (applied(model, small, others).logits - model(others).logits).norm()

    assert error(model=model, batches=[ids]) < 0.7 * error()


def test_a_streamed_run_solves_it_alike(tmp_path):
    model, batches = lopsided(), [torch.randint(96, (4, 32))]
    model.save_pretrained(tmp_path / "dense")
    tx = sf.quantize(sf.weights(model, [TABLE, "*o_proj.weight"]), sf.formats.integer(4))
    sf.oneshot_checkpoint(tx, model, tmp_path / "dense", tmp_path / "small", batches=batches)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
    assert_same(sf.load(tmp_path / "small")[TABLE].dense(), small[TABLE].dense())
