"""`sf.slim` as a whole, and from a recipe."""

import pytest
import torch

import sparsefn as sf
from sparsefn.oneshot.calibration import Calibration
from sparsefn.slimming.narrowing import kept_units
from sparsefn.slimming.removal import Removal
from sparsefn.slimming.slim import slimmed
from tests.families import IDS, tiny
from tests.slimming.models import error, reloaded_difference, residual_network, text, vectors

NEAREST = sf.solvers.nearest()


def rounding(bits):
    return lambda model: sf.quantize(sf.weights(model), sf.formats.integer(bits))


def running(model, small):
    return sf.apply(lambda params, x: sf.call(model, params, {}, x)[0], small)


def test_the_quantizer_aims_at_the_original_and_not_at_the_smaller_model():
    """Nothing is refitted before `then` here, so only the quantizer's solver can close the gap."""
    model, batches, x = residual_network([2, 1, 2]), vectors(), vectors(1, seed=1)[0]
    whole = Calibration.of(model, batches, {})
    data, _ = slimmed(whole, Removal(width=0.5, layers=1), NEAREST)
    tx, errors = rounding(6)(data.model), []
    for given in (data.blend, batches):
        solved = sf.oneshot(tx, sf.params(data.model), model=data.model, batches=given)
        errors.append(error(running(data.model, sf.finalize(tx, *solved)), model, x))
    assert errors[0] < 0.3 * errors[1]


def test_one_call_removes_and_quantizes_and_shares_no_memory():
    model, x = residual_network([2, 1, 2]), vectors(1, seed=1)[0]
    result = sf.slim(model, vectors(), width=0.5, layers=1, then=rounding(8))
    assert result.small["1.1.down.weight"].shape == (16, 32)  # 16 is its own multiple
    assert result.table["1.2.up.weight"] == {"removed": "channels", "before": 64, "after": 32}
    assert error(running(result.model, result.small), model, x) < 0.2
    memory = [{leaf.data_ptr() for leaf in one.parameters()} for one in (model, result.model)]
    assert memory[0].isdisjoint(memory[1])


@pytest.mark.parametrize(
    ("number", "share", "multiple", "kept"),
    [
        (1536, 0.25, 32, 1152),
        (11008, 0.25, 32, 8192),
        (1536, 0.3, 128, 1024),
        (100, 0.25, 32, 76),
        (10, 0.3, 1, 7),
        (64, 0.99, 32, 32),
        (12, 0.25, None, 9),
    ],
)
def test_a_width_is_rounded_to_what_kernels_and_groups_take(number, share, multiple, kept):
    assert kept_units(number, share, multiple) == kept


def test_a_shared_expert_keeps_the_width_that_the_config_derives(tmp_path):
    model = tiny("deepseek_v3", torch.float32, n_shared_experts=2)
    result = sf.slim(model, text(1), width=0.4, multiple=32, solver=NEAREST)
    assert result.model.config.moe_intermediate_size == 64
    assert reloaded_difference(result.model, tmp_path, input_ids=IDS) == 0


def test_a_size_that_no_config_can_say_is_noted():
    model = tiny("gpt2", torch.float32)
    notes = [
        sf.slim(model, text(1), solver=NEAREST, **{key: 0.5}).table.summary.get("note")
        for key in ("width", "heads")
    ]
    assert notes[0] is None
    assert "from_pretrained cannot load" in notes[1]


def test_a_recipe_does_what_the_call_does_and_builds_no_chain_for_the_whole_model():
    model = residual_network([2, 1, 2])
    text = (
        "{slim: {layers: =n}, variables: {n: 2}, chain: [quantize: {format: {integer: {bits: 4}}}]}"
    )
    recipe = sf.recipes.load(text, n=1)
    ours, called = (
        recipe.slim(model, iter(vectors())),
        sf.slim(model, vectors(), layers=1, then=rounding(4)),
    )
    torch.testing.assert_close(sf.dense(ours.small), sf.dense(called.small))
    assert sf.recipes.load(ours.small["0.weight"].recipe) == recipe
    with pytest.raises(ValueError, match=r"recipe\.slim"):
        recipe.build(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("{widht: 0.5}", "width"), ("{width: 25}", "share to remove"), ("{layers: few}", "layers")],
)
def test_a_wrong_setting_of_a_recipe_is_refused_with_its_line(settings, message):
    with pytest.raises(ValueError, match=f"line 2.*{message}"):
        sf.recipes.load(f"sparsefn: 1\nslim: {settings}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to remove"),
        ({"width": -0.5}, "width"),
        ({"layers": 0.01}, "less than one"),
        ({"heads": 0.5}, "no heads"),
        ({"width": 0.5, "then": sf.keep_zeros("*")}, "a function that makes a chain"),
        ({"width": 0.5, "solver": sf.solvers.gptq()}, "has no part"),
        ({"width": 0.5, "recover": 1}, "two batches"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sf.slim(residual_network([1, 1]), vectors(1), **options)
