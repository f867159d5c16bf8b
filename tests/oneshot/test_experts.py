import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.families import applied, tiny


class Uneven(nn.Module):
    """A mixture whose last expert is never chosen, on inputs that lie near a few directions."""

    def __init__(self, implementation):
        super().__init__()
        model = tiny("qwen3_moe", torch.float32, hidden_size=64, moe_intermediate_size=32)
        model.set_experts_implementation(implementation)
        self.experts, self.basis = model.model.layers[0].mlp.experts, torch.randn(8, 64)

    def inputs(self):
        return torch.randn(256, 8) @ self.basis + 0.05 * torch.randn(256, 64)

    def forward(self, x, expert=None):
        chosen = (
            torch.arange(len(x))[:, None] % 3 if expert is None else torch.full((len(x), 1), expert)
        )
        return self.experts(x, chosen, torch.ones(len(x), 1))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize(
    "make", [lambda w: sf.quantize(w, sf.formats.integer(3)), lambda w: sf.prune(w, 0.5)]
)
def test_an_expert_that_is_never_chosen_is_solved_as_well_as_the_others(make, implementation):
    model = Uneven(implementation)
    tx, x = make(sf.weights(model)), model.inputs()

    def errors(**data):
        small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data))
        with torch.no_grad():
            pairs = [(applied(model, small, x, at), model(x, at)) for at in range(4)]
        return [float((found - exact).norm() / exact.norm()) for found, exact in pairs]

    *usual, rare = errors(model=model, batches=[model.inputs() for _ in range(4)])
    assert rare < 1.2 * max(usual)
    assert rare < 0.7 * errors()[3]
    assert not model.experts._forward_pre_hooks
