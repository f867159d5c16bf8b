import dataclasses

import pytest
import torch

import sparsefn as sf
from sparsefn.oneshot import expert_slices
from tests.families import IDS, tiny
from tests.support import INT4

N_OF_M = {"sparsity": 0.5, "pattern": sf.patterns.n_of_m(2, 4)}


@pytest.mark.parametrize(
    ("pruning", "format", "stacks"),
    [
        (None, sf.formats.integer(4, group=32, symmetric=False), [3, 1]),
        (None, sf.formats.nvfp4(), [3, 1]),
        (N_OF_M, INT4, [3, 1]),
        ({"sparsity": 0.5}, INT4, [4]),  # experts compete for the weights that stay
    ],
)
def test_experts_are_solved_in_slices_as_they_are_together(pruning, format, stacks, monkeypatch):
    model = tiny(
        "mixtral", torch.float32, num_hidden_layers=1, hidden_size=32, intermediate_size=32
    )
    where, seen, default = sf.weights(model, "*down_proj"), [], sf.solvers.refit()
    links = [*([sf.prune(where, **pruning)] if pruning else []), sf.quantize(where, format)]

    def solve(weight, statistics, goal):
        seen.append(len(weight))
        return default.solve(weight, statistics, goal)

    def solved():
        tx, solver = sf.chain(*links), dataclasses.replace(default, solve=solve)
        result = sf.oneshot(tx, sf.params(model), model=model, batches=[IDS], solver=solver)
        return sf.finalize(tx, *result)[next(iter(where))]

    together = solved()
    monkeypatch.setattr(expert_slices, "_MOST_VALUES", 3 * 32 * 32)
    sliced = solved()
    assert seen == [4, *stacks]
    # The experts of one call are rounded in one order, so some codes differ.
    weight = model.get_parameter(next(iter(where))).detach()
    errors = [(leaf.dense() - weight).flatten(1).norm(dim=1) for leaf in (sliced, together)]
    torch.testing.assert_close(*errors, rtol=0.1, atol=0)
    assert not pruning or int(sliced.mask.sum()) == weight.numel() // 2


@pytest.mark.parametrize("tied", [True, False])
def test_a_large_head_is_solved_in_slices_as_it_is_whole(tied, monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 160}
    model, seen = tiny("llama", torch.float32, tie_word_embeddings=tied, **sizes), []
    where, default = sf.weights(model, ["lm_head.weight", "*up_proj.weight"]), sf.solvers.refit()

    def solve(weight, statistics, goal):
        seen.extend([] if "up_proj" in goal.name else [weight.shape[1]])
        return default.solve(weight, statistics, goal)

    def solved():
        tx = sf.quantize(where, sf.formats.integer(4, group=16, symmetric=False))
        solver = dataclasses.replace(default, solve=solve)
        result = sf.oneshot(tx, sf.params(model), model=model, batches=[IDS], solver=solver)
        small = sf.finalize(tx, *result)
        return small["model.embed_tokens.weight" if tied else "lm_head.weight"].dense()

    whole = solved()
    monkeypatch.setattr(expert_slices, "_MOST_OF_A_HEAD", 0)
    assert torch.isclose(solved(), whole, atol=1e-5).float().mean() > 0.95
    assert seen[-3:] == [64, 64, 32]
