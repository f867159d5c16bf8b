import pytest
import torch

import sparsefn as sf
from sparsefn.base import matmul
from sparsefn.oneshot import output_hessians as module
from sparsefn.oneshot.calibration import Blend, Calibration
from sparsefn.solving.problem import Goal
from tests.families import FAMILIES, OTHER_FAMILIES, tiny

TOKENS = torch.randint(10, 60, (8, 4), generator=torch.Generator().manual_seed(0))


def hessians_of(model, tokens=TOKENS, bits=4):
    goals = {
        name: Goal(name, model.get_parameter(name).shape, layout, format=sf.formats.integer(bits))
        for name, layout in dict(sf.weights(model)).items()
    }
    return module.output_hessians(Calibration.of(model, Blend([], [tokens]), {}), goals, 1)


def test_it_is_the_fisher_matrix_of_the_layers_output(monkeypatch):
    monkeypatch.setattr(matmul, "has_bfloat16", lambda device: False)
    for name in ("_DAMPING", "_DAMPING_FOR_SCARCITY", "_FLOOR"):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(module, "row_weights", torch.ones_like)
    model, ids, name = tiny("llama", torch.float32), TOKENS[:1, :1], "model.layers.0.mlp.down_proj"
    found = hessians_of(model, ids.expand(8192, 1))[f"{name}.weight"][0]

    def logits(shift):
        with model.get_submodule(name).register_forward_hook(lambda _, args, out: out + shift):
            return model(ids).logits[0, 0]

    zero = torch.zeros(len(found))
    jacobian, chances = torch.autograd.functional.jacobian(logits, zero), logits(zero).softmax(0)
    wanted = jacobian.T @ (chances.diag() - chances.outer(chances)) @ jacobian
    wanted = wanted.detach() / wanted.detach().diagonal().mean()
    assert (found - wanted).norm() < 0.12 * wanted.norm()
    assert (found.diag().diag() - wanted).norm() > 0.4 * wanted.norm()


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_every_family_gives_positive_definite_blocks(family):
    found = hessians_of(tiny(family))
    assert found
    assert all(torch.linalg.eigvalsh(blocks).min() > 0 for blocks in found.values())


def test_eight_bits_take_no_backward_pass():
    assert not hessians_of(tiny("llama"), bits=8)


def test_inference_mode_changes_nothing():
    wanted = hessians_of(tiny("llama"))
    with torch.inference_mode():
        found = hessians_of(tiny("llama"))
    assert wanted.keys() == found.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_a_model_with_no_gradient_is_solved_without_them(capsys):
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda _, args, out: torch.igamma(out.exp(), out.exp()))
    assert not hessians_of(model)
    assert "no gradient" in capsys.readouterr().err
