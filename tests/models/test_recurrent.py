"""Recurrent layers, against torch's own and against their formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import sparsefn as sf
from sparsefn.base.trees import tensors
from sparsefn.models import recurrent
from sparsefn.models.tap import Tap

INT8, UINT8 = sf.formats.integer(8), sf.formats.integer(8, symmetric=False)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
LAYERS = {
    "lstm": lambda: nn.LSTM(6, 8),
    "projected": lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=5, batch_first=True),
    "projected with no bias": lambda: nn.LSTM(6, 8, 2, bias=False, proj_size=5),
    "gru": lambda: nn.GRU(6, 8, 3, bidirectional=True, dropout=0.5).eval(),
    "tanh": lambda: nn.RNN(6, 8, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(6, 8, 2, nonlinearity="relu", bidirectional=True),
}
CELLS = {
    "lstm cell": lambda: nn.LSTMCell(6, 8),
    "gru cell": lambda: nn.GRUCell(6, 8, bias=False),
    "relu cell": lambda: nn.RNNCell(6, 8, nonlinearity="relu"),
}


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn = layer
        self.head = nn.Linear(layer(torch.ones(1, 1, 6))[0].shape[-1], 4)

    def forward(self, x):
        if not self.rnn.batch_first:
            x = x.transpose(0, 1)
        lengths = [
            x.shape[self.rnn.batch_first] - at % 3
            for at in range(len(x[0]) if not self.rnn.batch_first else len(x))
        ]
        packed = pack_padded_sequence(x, lengths, self.rnn.batch_first, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def opened(layer, *args):
    """The layer's results under a tap, which must have seen each of its weights."""
    seen = set()
    hooks = {name: lambda x, name=name: (seen.add(name), x)[1] for name in sf.weights(layer)}
    out = Tap(dict(layer.named_parameters()), hooks).run(layer, *args)
    assert seen == {name for name, _ in layer.named_parameters() if name.startswith("weight")}
    return out


def applied(model, small, x):
    return sf.apply(lambda params: sf.call(model, params, {}, x)[0], small)()


def error(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm())


@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
@pytest.mark.parametrize("kind", LAYERS)
def test_an_opened_layer_gives_the_outputs_and_gradients_of_torch(kind, form):
    layer, x = LAYERS[kind](), torch.randn(4, 4, 6)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False)
    x = x[0] if form == "unbatched" else x
    with torch.no_grad():
        state = layer(x)[1]
    found, wanted = opened(layer, x, state), layer(x, state)
    torch.testing.assert_close(tensors(found), tensors(wanted))
    assert form == "packed" or found[0].is_contiguous() == wanted[0].is_contiguous()
    losses = [sum(x.square().sum() for x in tensors(out).values()) for out in (found, wanted)]
    gradients = [torch.autograd.grad(loss, list(layer.parameters())) for loss in losses]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", CELLS)
def test_an_opened_cell_gives_the_outputs_of_torch(kind):
    cell, x = CELLS[kind](), torch.randn(3, 6)
    torch.testing.assert_close(opened(cell, x, cell(x)), cell(x, cell(x)))


def test_dropout_acts_between_layers_in_training():
    layer, x = nn.GRU(6, 8, 2, dropout=1.0), torch.randn(3, 2, 6)
    torch.testing.assert_close(opened(layer, x), layer(x))


def test_a_layer_whose_activations_are_not_wanted_runs_as_one_call(monkeypatch):
    model, x = Tagger(nn.GRU(6, 8)), torch.randn(3, 5, 6)
    tx = sf.chain(
        sf.quantize(sf.weights(model), INT8),
        sf.quantize_activations("head.weight", UINT8, dynamic="tensor"),
    )
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    monkeypatch.setattr(recurrent, "step", None)
    assert 0 < error(applied(model, small, x), model(x)) < 0.02


def test_dynamic_inputs_are_rounded_once_and_hidden_states_at_each_step():
    layer, x = nn.RNN(6, 8, batch_first=True), torch.randn(3, 5, 6)
    tx = sf.quantize(sf.weights(layer), INT8, activations=sf.formats.integer(3), dynamic="tensor")
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(layer)))
    own, rounded = sf.dense(small), small["weight_hh_l0"].activations["input"]
    hidden = torch.zeros(3, 8)
    for now in rounded(x).unbind(1):
        gates = F.linear(now, own["weight_ih_l0"], own["bias_ih_l0"])
        hidden = (gates + F.linear(rounded(hidden), own["weight_hh_l0"], own["bias_hh_l0"])).tanh()
    torch.testing.assert_close(applied(layer, small, x)[1][0], hidden)


@pytest.mark.parametrize("dynamic", [None, "token"])
@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_w8a8_is_calibrated_on_sequences_of_several_lengths(kind, dynamic):
    model, x = Tagger(LAYERS[kind]()).eval(), torch.randn(5, 9, 6)
    tx = sf.quantize(sf.weights(model), INT8, activations=UINT8, dynamic=dynamic)
    batches = [torch.randn(16, length, 6) for length in (3, 5)]
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
    assert all("input" in small[name].activations for name in sf.weights(model))
    assert 0 < error(applied(model, small, x), model(x)) < 0.03


@pytest.mark.parametrize("kind", ["lstm", "projected", "gru"])
def test_the_solver_beats_magnitude_pruning(kind):
    model, mixing = Tagger(LAYERS[kind]()).eval(), torch.randn(2, 6)
    *batches, x = (torch.randn(32, length, 2) @ mixing for length in (4, 6, 5))
    tx = sf.prune(sf.weights(model, exclude="head.*"), 0.5)
    solved, plain = (
        error(
            applied(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data)), x), model(x)
        )
        for data in ({"model": model, "batches": batches}, {})
    )
    assert solved < 0.5 * plain


@pytest.mark.parametrize("dynamic", [None, "tensor"])
def test_both_drivers_train_alike_with_rounded_activations(dynamic):
    model, x = Tagger(nn.LSTM(6, 8)), torch.randn(4, 5, 6)
    rounding = sf.quantize(
        sf.weights(model), INT8, activations=sf.formats.integer(4), dynamic=dynamic
    )
    tx = sf.chain(sf.sgd(0.1), rounding)
    step = sf.make_step(lambda p: sf.call(model, p, {}, x)[0].square().mean(), tx, compile=False)
    first = params = sf.params(model)
    state = tx.init(params)
    for _ in range(3):
        params, state, _ = step(params, state)
    handle = sf.attach(rounding, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(dict(model.named_parameters()), params)
    assert not params["rnn.weight_hh_l0"].equal(first["rnn.weight_hh_l0"])
    torch.testing.assert_close(applied(model, handle.finalize(), x), model(x))


def test_a_state_from_before_recurrent_layers_were_selected_resumes():
    def chain(weights):
        rounding = sf.quantize(weights, INT8, activations=UINT8)
        return sf.chain(sf.sgd(0.1), sf.prune(weights, 0.5, start=1, end=2), rounding)

    def finished(tx):
        step = sf.make_step(
            lambda p: sf.call(model, p, {}, x)[0].square().mean(), tx, compile=False
        )
        params, state = sf.params(model), before.init(sf.params(model))
        for _ in range(3):
            params, state, _ = step(params, state)
        return sf.dense(sf.finalize(tx, params, state))

    model, x = Tagger(nn.GRU(6, 8)), torch.randn(4, 5, 6)
    before = chain(sf.weights(model, exclude="rnn.*"))
    torch.testing.assert_close(finished(chain(sf.weights(model))), finished(before), rtol=0, atol=0)


@pytest.mark.slow
def test_a_cell_with_rounded_activations_trains_in_a_compiled_step():
    def trained(compile):
        step = sf.make_step(lambda p: sf.call(cell, p, {}, x, x)[0].sum(), tx, compile=compile)
        return step(sf.params(cell), tx.init(sf.params(cell)))[0]

    cell, x = nn.GRUCell(6, 6), torch.randn(3, 6)
    rounding = sf.quantize(sf.weights(cell), INT8, activations=UINT8, dynamic="token")
    tx = sf.chain(sf.sgd(0.1), rounding)
    torch.testing.assert_close(trained(True), trained(False))
