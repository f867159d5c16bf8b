"""Optimizers that do not take one plain step after one backward pass."""

import pytest
import torch

import sparsefn as sf
from tests.bridges.test_attach import CHAINS, loss_of, pure
from tests.support import WEIGHTS, assert_near, assert_same, batch, mlp, zeros


def closure_of(model, optimizer, loss):
    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    return closure


def masked_least_squares(x, y, mask, ridge=0.0):
    """The minimum of the mean squared error plus `ridge * |w|^2`, one output at a time."""
    best = torch.zeros(mask.shape, dtype=x.dtype)
    for row, kept in enumerate(mask):
        gram = x[:, kept].T @ x[:, kept] + ridge * y.numel() * torch.eye(int(kept.sum()))
        best[row, kept] = torch.linalg.solve(gram, x[:, kept].T @ y[:, row])
    return best


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("ridge", [0.0, 0.05])
@pytest.mark.parametrize("schedule", [{}, {"end": 4, "every": 1}], ids=["at once", "gradually"])
def test_lbfgs_finds_the_minimum_under_the_mask(search, ridge, schedule):
    model = torch.nn.Linear(8, 4, bias=False).double()
    x, y = (part.double() for part in batch(rows=64))
    decay = sf.Transform(
        lambda params: {},
        lambda updates, state, params: (updates, state),
        stage="penalty",
        penalty=lambda view, state: ridge * view["weight"].square().sum(),
    )
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn=search)
    handle = sf.attach(sf.chain(decay, sf.prune("weight", 0.5, **schedule)), model, optimizer)
    for _ in range(7):
        optimizer.step(closure_of(model, optimizer, lambda m: (m(x) - y).square().mean()))
    mask = handle.state["prune"]["mask"]["weight"]
    assert (zeros(mask), handle.metrics()["step"]) == (16, 7)
    assert_near(model.weight.detach(), masked_least_squares(x, y, mask, ridge), 1e-3)


def split(model):
    matrices, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [torch.optim.AdamW(biases, 0.01), torch.optim.AdamW(matrices, 0.01)]


@pytest.mark.parametrize("name", CHAINS)
def test_two_optimizers_equal_one(name):
    model = mlp()
    optimizers = split(model)
    handle = sf.attach(sf.chain(*CHAINS[name][0], *CHAINS[name][1]), model, optimizers)
    for index in range(7):
        handle.loss(loss_of(model, index)).backward()
        for optimizer in optimizers[:: 1 if index % 2 else -1]:
            optimizer.step()
            optimizer.zero_grad()
    assert_near((sf.params(model), sf.dense(handle.finalize())), pure(name))


def test_learned_scales_go_to_the_optimizer_that_takes_any_shape():
    model = mlp()
    others, matrices = split(model)
    both = [others, torch.optim.Muon(matrices.param_groups[0]["params"])]
    handle = sf.attach(sf.chain(*CHAINS["learned"][1]), model, both)
    loss_of(model).backward()
    for optimizer in both:
        optimizer.step()
    assert handle.state["quantize"]["learned"]["fc1.weight:scale"].any()


def test_optimizers_that_take_turns_each_make_an_update():
    model = mlp()
    biases, matrices = split(model)
    handle = sf.attach(sf.straight_through(WEIGHTS, 0.5, end=3), model, [biases, matrices])
    for optimizer in (matrices, matrices, biases, matrices):
        loss_of(model).backward()
        optimizer.step()
    loss_of(model)
    assert (handle.metrics()["step"], zeros(model.fc1.weight)) == (4, 64)


@pytest.mark.parametrize("unscaled_first", [False, True])
def test_gradients_that_are_still_scaled_are_never_read(unscaled_first):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizers = split(model)
    sf.attach(sf.clip_by_global_norm(0.1), model, optimizers)
    scaler.scale(loss_of(model)).backward()
    for optimizer in optimizers if unscaled_first else ():
        scaler.unscale_(optimizer)
    scaler.step(optimizers[0])
    if unscaled_first:
        scaler.step(optimizers[1])
        assert_near(sf.analysis.global_norm([p.grad for p in model.parameters()]).item(), 0.1)
    else:
        with pytest.raises(ValueError, match=r"scaler\.unscale_"):
            scaler.step(optimizers[1])


@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_that_was_not_attached_cannot_undo_the_masks(order):
    model = mlp()
    optimizers = split(model)
    sf.attach(sf.prune(WEIGHTS, 0.5), model, optimizers[0])
    for _ in range(3):
        loss_of(model).backward()
        for optimizer in optimizers[::order]:
            optimizer.step()
    loss_of(model)
    assert zeros(model.fc1.weight) == 64


def test_an_optimizer_whose_step_a_link_would_miss_is_named():
    model = mlp()
    attached, forgotten = split(model)
    sf.attach(sf.straight_through(WEIGHTS, 0.5, end=4), model, attached)
    loss_of(model).backward()
    attached.step()
    forgotten.step()
    with pytest.raises(ValueError, match=r"'fc1\.weight'.*not attached"):
        attached.step()


def test_the_step_that_fills_an_empty_state_is_no_update():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)
    handle = sf.attach(sf.prune(WEIGHTS, 0.5), model, optimizer)
    before = handle.state_dict()
    get_optimizer_state_dict(model, optimizer)
    assert optimizer.state
    assert_same(handle.state_dict(), before)
    optimizer.state.clear()
    loss_of(model).backward()
    optimizer.step()  # the first of a warm-up, at a rate of zero
    assert handle.metrics()["step"] == 1
