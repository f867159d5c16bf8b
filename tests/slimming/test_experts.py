"""Choosing experts, and mending their router."""

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.families import IDS, tiny
from tests.slimming.models import error, reloaded_difference, text, vectors

NEAREST = sf.solvers.nearest()


class Mixture(nn.Module):
    """Its router does not renormalize the weights of the two experts that it chooses."""

    def __init__(self, gains):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.top_k = nn.Linear(8, len(gains)), 2
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8, bias=False)) for _ in gains
        )
        for expert, gain in zip(self.experts, gains, strict=True):
            expert[2].weight.data *= gain

    def forward(self, x, barred=()):
        logits = self.gate(x).index_fill(-1, torch.tensor(barred).long(), -torch.inf)
        weights, chosen = logits.softmax(-1).topk(self.top_k)
        shares = torch.zeros_like(logits).scatter(-1, chosen, weights)
        return sum(shares[..., at, None] * expert(x) for at, expert in enumerate(self.experts))


def test_the_experts_that_go_are_those_of_a_greedy_search_by_brute_force():
    model, batches = Mixture([1, 3, 0.3, 2, 0.6, 4]), vectors()
    x, gone = torch.cat(batches), []
    for _ in range(3):
        left = sorted({*range(6)} - {*gone})
        gone.append(min(left, key=lambda one: error(lambda x: model(x, [*gone, one]), model, x)))
    result = sf.slim(model, batches, experts=0.5, solver=NEAREST)
    assert result.table[""]["which"] == " ".join(map(str, sorted(gone)))
    torch.testing.assert_close(result.model(x), model(x, gone))


def test_a_mended_router_is_closer_on_other_data_and_the_original_is_untouched():
    model, x = Mixture([1] * 6), vectors(1, seed=1)[0]
    before = sf.params(model)
    mended, plain = (sf.slim(model, vectors(), experts=3, solver=one) for one in (None, NEAREST))
    assert error(mended.model, model, x) < 0.7 * error(plain.model, model, x)
    torch.testing.assert_close(sf.params(model), before, rtol=0, atol=0)


def test_of_two_experts_that_stand_in_for_each_other_one_stays():
    model = tiny(
        "mixtral", torch.float32, num_hidden_layers=1, num_local_experts=6, num_experts_per_tok=1
    )
    block = model.model.layers[0].mlp
    for leaf in (block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj):
        leaf.data[1], leaf.data[3] = leaf[0], leaf[2]
    result = sf.slim(model, text(), experts=2, solver=NEAREST)
    assert [int(at) // 2 for at in result.table["model.layers.0.mlp"]["which"].split()] == [0, 1]
    torch.testing.assert_close(result.model(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("family", "changes", "left"),
    [
        ("gpt_oss", {}, {"num_local_experts": 2}),
        ("llama4", {}, {"num_local_experts": 2}),
        ("olmoe", {"num_experts_per_tok": 3}, {"num_experts": 2, "num_experts_per_tok": 2}),
        ("glm4_moe", {"n_routed_experts": 8, "n_group": 2}, {"n_routed_experts": 4, "n_group": 2}),
    ],
)
def test_a_model_with_fewer_experts_loads_from_its_config(family, changes, left, tmp_path):
    result = sf.slim(tiny(family, torch.float32, **changes), text(2), experts=0.5)
    assert {key: getattr(result.model.config, key) for key in left} == left
    assert reloaded_difference(result.model, tmp_path, input_ids=IDS) == 0
    if "n_group" in left:
        for which in result.table.column("which").values():
            assert [int(at) // 4 for at in which.split()] == [0, 0, 1, 1]


def test_a_router_keeps_a_choice():
    with pytest.raises(ValueError, match="needs 2 to choose among"):
        sf.slim(Mixture([1] * 4), vectors(1), experts=3)
