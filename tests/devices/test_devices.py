"""Nothing assumes the CPU. Each test runs on a simulated device, and on a GPU where there is one."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call

import sparsefn as sf
from sparsefn.base.trees import map_tensors
from tests import families
from tests.contract.catalogue import CHAINS, STEPS
from tests.devices import simulated
from tests.support import INT4, INT8, MODEL, WEIGHTS, assert_near, batch, loss_fn, train

UINT8 = sf.formats.integer(8, symmetric=False)
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda")
    else:
        with simulated.simulating() as device:
            yield device


def to(device, tree):
    return map_tensors(lambda leaf: leaf.to(device), tree)


def model_on(device):
    model = copy.deepcopy(MODEL)
    for layer in (model.fc1, model.fc2):
        layer.weight, layer.bias = (nn.Parameter(x.detach().to(device)) for x in layer.parameters())
    return model


def waits(device, step):
    """Where `step` makes the host wait."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return []
    simulated.WAITS.clear()
    step()
    return list(simulated.WAITS)


@pytest.mark.parametrize("name", CHAINS)
def test_a_step_agrees_with_the_cpu_and_between_refreshes_never_waits(name, device):
    tx, model = CHAINS[name], model_on(device)
    step = sf.make_step(loss_fn, tx, compile=False)
    run = sf.params(model), tx.init(sf.params(model), model=model, example=to(device, batch()[0]))
    for index in range(STEPS):
        run = step(*run, *to(device, batch(index)))[:2]
    assert_near(to("cpu", run), train(tx, STEPS), 1e-3)
    small = sf.finalize(tx, *run, partial=True)
    assert_near(to("cpu", sf.dense(small)), to("cpu", tx.view(*run)))
    if name not in (
        "skip_nonfinite",
        "scale_loss",
        "offload",
        "custom offloaded",
    ):  # these must wait
        found = waits(device, functools.partial(step, *run, *to(device, batch())))
        assert not found, "\n".join(found)


def test_an_ordinary_loop_never_waits_between_refreshes(device):
    model, (x, y) = model_on(device), to(device, batch())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tx = sf.chain(
        sf.clip_by_global_norm(1.0),
        sf.prune(WEIGHTS, 0.5, end=20, every=10, initial=0.25, score=sf.scores.fisher()),
        sf.quantize(WEIGHTS, INT8, activations=UINT8),
    )

    def step():
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()

    with sf.attach(tx, model, optimizer):
        step(), step()
        assert not waits(device, step)


@pytest.mark.parametrize("solver", ["refit", "sparsegpt", "gptq", "wanda", "nearest"])
def test_solvers_agree_with_the_cpu(solver, device):
    tx = sf.chain(sf.prune(WEIGHTS, 0.5), sf.quantize(WEIGHTS, INT4, activations=UINT8))
    batches, model = [batch(index, 40)[0] for index in range(4)], model_on(device)
    solve = functools.partial(sf.oneshot, tx, solver=getattr(sf.solvers, solver)())
    wanted = solve(sf.params(MODEL), model=MODEL, batches=batches)
    found = solve(sf.params(model), model=model, batches=to(device, batches))
    assert_near(to("cpu", found), wanted, 1e-2)
    sent = solve(sf.params(MODEL), model=MODEL, batches=batches, device=device)
    assert_near(sent, wanted, 1e-2)


def test_files_analyses_and_the_search_work_there(device, tmp_path):
    def run(model, x):
        params, A = sf.params(model), sf.analysis
        tx = sf.chain(sf.prune(WEIGHTS, 0.5), sf.quantize(WEIGHTS, INT4, activations=UINT8))
        small = sf.finalize(tx, *sf.oneshot(tx, params, model=model, batches=[x]))
        sf.save(tmp_path / "small", small)
        small = sf.load(tmp_path / "small", like=small)
        loss = lambda params, x: functional_call(model, params, (x,)).square().mean()  # noqa: E731
        tuned = sf.tune(model, lambda f: -float(f(x).abs().sum()), batches=[x], max_bits=12)
        tables = [
            A.layers(model, small, x).summary,
            A.activations(model, [x], tree=small, samples=2),
            A.compare(model, small, [x]),
            A.quantization_error(model, small, [x]),
            A.pruning_estimate(params, WEIGHTS),
            A.pruning_loss(loss, params, WEIGHTS, [x]),
            {"met": all(tuned.trials.column("met").values())},
        ]
        assert "fc1.weight" in sf.report(model, small, batches=[x]).html
        return [dict(table) for table in tables]

    x = batch(0, 40)[0]
    assert_near(run(model_on(device), x.to(device)), run(MODEL, x), 1e-2)


def test_channels_are_found_and_cut_there(device):
    def run(model, x):
        tx = sf.prune(groups := sf.channels(model, x), 0.5)
        narrow = sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))), groups)
        return narrow(x).detach().cpu()

    x = batch()[0]
    assert_near(run(model_on(device), x.to(device)), run(MODEL, x))


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_reparametrizing_agrees_with_the_cpu(family, device):
    model = families.tiny(family, torch.float32, tie_word_embeddings=False)
    tx = sf.quantize(sf.weights(model), INT8)
    solver = sf.solvers.rotate(then=sf.solvers.equalize(then=sf.solvers.nearest()))
    solve = functools.partial(sf.oneshot, tx, solver=solver)
    wanted = solve(sf.params(model), model=model, batches=[families.IDS])[0]
    sent = solve(sf.params(model), model=model, batches=[families.IDS], device=device)[0]
    assert_near(sent, wanted, 1e-3)
    found = solve(to(device, sf.params(model)), model=model, batches=[families.IDS])[0]
    assert_near(to("cpu", found), wanted, 1e-3)
