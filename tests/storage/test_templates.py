"""States that were stored when selectors found less, and so have less than `tx.init` gives now."""

import pytest
import torch
from torch import nn

import sparsefn as sf

INT8 = sf.formats.integer(8)
STORES = pytest.mark.parametrize("store", [sf, sf.distributed], ids=["file", "sharded"])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)
        self.rnn, self.head = nn.GRU(8, 8, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.rnn(self.second(self.first(x).relu()))[0])


def trained(model, tx, params, state, steps):
    x = torch.linspace(-2, 2, 96).sin().view(4, 3, 8)
    step = sf.make_step(lambda p: sf.call(model, p, {}, x)[0].square().mean(), tx, compile=False)
    for _ in range(steps):
        params, state, _ = step(params, state)
    return params, state


def resumed_twice(store, path, model, tx, run):
    for _ in range(2):
        store.save(path, run)
        params = sf.params(model)
        run = trained(model, tx, *store.load(path, like=(params, tx.init(params))), 2)
    return run


@STORES
@pytest.mark.parametrize(
    "links",
    [
        lambda w: [sf.prune(w, 0.5, end=4, every=1, behind="last"), sf.group_lasso(w, 0.1)],
        lambda w: [sf.quantize(w, INT8, scales=sf.scales.learned(), activations=INT8)],
        lambda w: [sf.quantize(w, INT8), sf.quantize_activations(w, INT8, dynamic="token")],
        lambda w: [sf.keep_zeros(w), sf.lora(w, 2)],
    ],
)
def test_a_state_without_recurrent_weights_goes_on_as_it_would_have(store, links, tmp_path):
    model = Tagger()
    before = sf.chain(sf.adamw(0.01), *links(sf.weights(model, exclude="rnn.*")))
    run = trained(model, before, sf.params(model), before.init(sf.params(model)), 1)
    tx = sf.chain(sf.adamw(0.01), *links(sf.weights(model)))
    found = resumed_twice(store, tmp_path / "run", model, tx, run)
    torch.testing.assert_close(found, trained(model, before, *run, 4), rtol=0, atol=0)


def test_parameters_that_lack_a_recurrent_layer_are_still_refused(tmp_path):
    params = sf.params(Tagger())
    sf.save(tmp_path / "run", {"weights": {n: x for n, x in params.items() if "rnn" not in n}})
    with pytest.raises(ValueError, match=r"lacks 'weights.rnn.weight_ih_l0'"):
        sf.load(tmp_path / "run", like={"weights": params})


def channel_pruning(model, **selection):
    groups = sf.channels(model, torch.randn(4, 3, 8), **selection)
    pruning = sf.prune(groups, 0.5, end=4, every=1, budget=sf.budgets.global_threshold())
    return sf.chain(sf.sgd(0.1), pruning)


@STORES
def test_a_state_with_fewer_groups_of_channels_goes_on_with_those(store, tmp_path):
    model = Tagger()
    before, tx = channel_pruning(model, include="first.*"), channel_pruning(model)
    params, state = trained(model, before, sf.params(model), before.init(sf.params(model)), 1)
    wanted = trained(model, before, params, state, 4)
    del state["prune"]["groups"]  # which releases did not store
    found = resumed_twice(store, tmp_path / "run", model, tx, (params, state))
    torch.testing.assert_close(found[0], wanted[0], rtol=0, atol=0)
    assert sf.metrics(tx, found[1]) == sf.metrics(before, wanted[1])
    sf.finalize(tx, *found)


def test_a_state_that_counts_its_groups_must_have_them_all(tmp_path):
    model = Tagger()
    params, tx = sf.params(model), channel_pruning(model)
    state = channel_pruning(model, include="first.*").init(params)
    sf.save(tmp_path / "state", state)
    with pytest.raises(ValueError, match="lacks"):
        sf.load(tmp_path / "state", like=tx.init(params))
    with pytest.raises(ValueError, match="lacks"):
        trained(model, tx, params, state, 1)


def test_a_search_without_recurrent_weights_resumes(tmp_path):
    model, x = Tagger(), torch.randn(4, 3, 8)
    settings = {"batches": [x], "max_bits": 9, "formats": [INT8], "checkpoint": tmp_path / "search"}

    def evaluate(forward):
        return -float((forward(x) - model(x)).square().mean())

    before = sf.tune(model, evaluate, where=sf.weights(model, exclude="rnn.*"), **settings)
    assert sf.tune(model, evaluate, **settings).recipe == before.recipe
