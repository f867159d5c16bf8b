import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.base.fused import fused_groups

NVFP4 = sf.formats.nvfp4()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(32, 32) for _ in range(4))
        with torch.no_grad():
            self.k_proj.weight *= 5

    def forward(self, x):
        return self.o_proj(self.q_proj(x) * self.k_proj(x) + self.v_proj(x))


def test_only_siblings_that_a_server_joins_are_grouped():
    names = ["a.q_proj.weight", "a.k_proj.weight", "a.o_proj.weight", "b.v_proj.weight"]
    names += ["a.q_proj.bias", "m.experts.gate_up_proj", "m.experts.down_proj", "weight"]
    assert fused_groups(names) == [tuple(names[:2]), tuple(names[5:7])]


def without_data(model, tx, x):
    return sf.oneshot(tx, sf.params(model))


def solved(model, tx, x):
    return sf.oneshot(tx, sf.params(model), model=model, batches=[x])


def trained(model, tx, x):
    params = sf.params(model)
    state = tx.init(params)

    def loss(params):
        return torch.func.functional_call(model, params, x).square().mean()

    for _ in range(3):
        grads, (_, seen) = torch.func.grad(tx.wrap(loss, state), has_aux=True)(params)
        updates, state = tx.update(grads, state, params, seen=seen)
        params = sf.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("options", [{}, {"freeze": 2}])
@pytest.mark.parametrize("run", [without_data, solved, trained])
def test_fused_layers_share_their_tensor_scale_and_ship_as_they_were_seen(run, options):
    model = Attention()
    tx = sf.chain(sf.adam(0.01), sf.quantize(sf.weights(model), NVFP4, **options))
    params, state = run(model, tx, torch.randn(256, 32))
    small, seen = sf.finalize(tx, params, state), tx.view(params, state)
    q, k, v, o = (float(small[f"{r}_proj.weight"].grid["tensor_scale"]) for r in "qkvo")
    assert q == k == v != o
    for name in sf.weights(model):
        assert torch.equal(small[name].dense(), seen[name])
        assert (seen[name] - params[name]).norm() < 0.12 * params[name].norm()


@pytest.mark.parametrize(("size", "is_one"), [(0.02, True), (1e-4, False)])
def test_experts_take_a_tensor_scale_of_one_unless_they_are_too_small_for_it(size, is_one):
    params = {"w": torch.randn(4, 32, 64) * size}
    tx = sf.quantize(sf.Weights({"w": sf.Layout(stack=4, stack_axis=True)}), NVFP4)
    leaf = sf.finalize(tx, *sf.oneshot(tx, params))["w"]
    assert (leaf.grid["tensor_scale"] == 1) == is_one
    assert (leaf.dense() - params["w"]).norm() < 0.11 * params["w"].norm()
