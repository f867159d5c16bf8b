import copy

import optree
import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.nn.utils import fuse_conv_bn_eval

import sparsefn as sf
from tests.contract.laws import through_a_file
from tests.support import assert_near, assert_same, hand_written

X = torch.linspace(-2, 3, 8 * 2 * 25).sin().view(8, 2, 5, 5) + 0.5
PER_TENSOR = sf.formats.integer(4, block="tensor")


def network(layer=None):
    model = nn.Sequential(
        layer or nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)
    )
    model[1].weight.data = torch.tensor([2.0, -0.5, 0.1, 1.0])
    model[1].bias.data.normal_()
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model


def predictor(model):
    return lambda params, x: sf.call(model, params, {}, x)[0]


def loss_of(model):
    return lambda params, x: (predictor(model)(params, x) - 1).square().mean()


def test_the_weights_are_those_that_torch_fuses():
    model = network().eval()
    tx, params = sf.fold_batch_norm(model, X), sf.params(model)
    view, fused = tx.view(params, tx.init(params)), fuse_conv_bn_eval(model[0], model[1])
    assert_near((view["0.weight"], view["0.bias"] + view["1.bias"]), (fused.weight, fused.bias))


@pytest.mark.parametrize("layer", [None, nn.ConvTranspose2d(2, 4, 3, groups=2, bias=False)])
def test_a_folded_model_loads_back_and_computes_the_same(layer):
    model = network(layer).eval()
    tx, expected = sf.fold_batch_norm(model, X), model(X)
    sf.load_into(
        model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model)), buffers=sf.buffers(model))
    )
    assert_near(model(X), expected)
    assert_near(model[1](torch.ones(1, 4, 1, 1)).flatten(), 1 + model[1].bias)


@pytest.mark.parametrize("zero_gain", [False, True])
@pytest.mark.parametrize("freeze", [None, 2])
def test_training_equals_torchs_and_freezing_equals_its_eval_mode(freeze, zero_gain):
    model = network()
    model[1].weight.data[0] *= not zero_gain
    reference, params = copy.deepcopy(model), sf.params(model)
    tx = sf.chain(sf.sgd(0.1), sf.fold_batch_norm(model, X, freeze=freeze))
    state = tx.init(params)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)

    def loss_fn(params, buffers, x):
        out, buffers = sf.call(model, params, buffers, x)
        return (out - 1).square().mean(), buffers

    step = sf.make_step(loss_fn, tx, has_aux=True, compile=False)
    for index in range(4):
        params, state, _ = step(params, state, sf.buffers(model), X * (1 + index))
        reference[1].train(freeze is None or index < freeze)
        optimizer.zero_grad()
        (reference(X * (1 + index)) - 1).square().mean().backward()
        optimizer.step()
    assert_near(params, sf.params(reference), 1e-4)
    model.eval()
    assert_near(
        sf.apply(predictor(model), sf.finalize(tx, params, state))(X), reference.eval()(X), 1e-4
    )


@pytest.mark.slow
def test_it_meets_the_laws_between_a_pruner_and_a_quantizer():
    model = network()
    model[1].num_batches_tracked = None
    weights, params = sf.weights(model), sf.params(model)
    tx = sf.chain(
        sf.adamw(0.01),
        sf.prune(weights, 0.5),
        sf.fold_batch_norm(model, X, freeze=2),
        sf.quantize(weights, PER_TENSOR),
    )
    before, step = copy.deepcopy(model.state_dict()), hand_written(tx, loss_of(model))
    first = step(params, tx.init(params), X)[:2]
    params, state, loss = step(*first, X)
    assert_same(step(*through_a_file(first), X), (params, state, loss))
    assert_near(torch.compile(step, fullgraph=True, backend="aot_eager")(*first, X)[2], loss)
    both = optree.tree_map(lambda leaf: torch.stack([leaf, leaf]), first)
    assert_near(vmap(step, (0, 0, None))(*both, X)[2], loss.expand(2))
    assert_same(model.state_dict(), before)

    small, predict = through_a_file(sf.finalize(tx, params, state)), predictor(model.eval())
    assert_same({name: sf.dense(small[name]) for name in params}, tx.view(params, state))
    assert_same(sf.apply(predict, small)(X), tx.apply(predict, state)(params, X))
    assert (small["0.weight"].grid["scale"].numel(), int(small["0.weight"].mask.sum())) == (1, 36)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)

    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y) * y + x).relu_()


def test_nothing_fuses_with_an_output_that_is_read_twice():
    assert sf.analysis.fusions(Forked(), X) == {"conv.weight": (), "conv.weight:add0": ("relu",)}
    with pytest.raises(ValueError, match="no BatchNorm to fold"):
        sf.fold_batch_norm(Forked(), X)


def test_an_output_is_rounded_after_what_fuses_with_it():
    model = network()
    tx = sf.quantize_activations(sf.weights(model), PER_TENSOR, at="outputs")
    state = tx.init(sf.params(model), model=model, example=X)
    assert list(state["quantize_activations"]["sites"]) == ["0.weight:relu0", "3.weight:output"]
    with pytest.raises(ValueError, match="model=model, example=batch"):
        tx.init(sf.params(model))


class Auxiliary(Forked):
    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y), y.mean()) if self.training else self.norm(y)


def tied():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("model", "example"),
    [
        (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)), torch.ones(4, 6, 8)),
        (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6, affine=False)), torch.ones(4, 8)),
        (
            nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6, track_running_stats=False)),
            torch.ones(4, 8),
        ),
        (tied(), torch.arange(4)),
        (Auxiliary(), X),
    ],
)
def test_what_folding_would_change_is_not_folded(model, example):
    with pytest.raises(ValueError, match="no BatchNorm to fold"):
        sf.fold_batch_norm(model, example)
