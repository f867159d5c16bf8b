import copy

import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.models.batch_norm import fold_module
from tests.support import INT8, assert_near

X = torch.randn(32, 2, 6, 6, generator=torch.Generator().manual_seed(0))
NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "no affine": lambda: nn.BatchNorm2d(8, affine=False),
    "instance": lambda: nn.InstanceNorm2d(8, track_running_stats=True),
}


def pretrained(norm=NORMS["batch"], bias=True):
    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, bias=bias), norm(), nn.ReLU(), nn.Flatten()),
        *(nn.LayerNorm(128, elementwise_affine=bias), nn.Linear(128, 4, bias=bias)),
    )
    model(X)
    return model.eval()


def trained_apart(model):
    """The parameters and buffers of a copy after some steps."""
    twin = copy.deepcopy(model).train()
    optimizer = torch.optim.Adam(twin.parameters(), 0.02)
    for _ in range(5):
        optimizer.zero_grad()
        (twin(X) - 1).square().mean().backward()
        optimizer.step()
    return sf.params(twin), sf.buffers(twin)


def pruned(model, params):
    tx = sf.prune(sf.weights(model), 0.5)
    return sf.finalize(tx, *sf.oneshot(tx, params))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize(
    "use",
    [
        lambda model, params: sf.export.module(model, pruned(model, params)),
        lambda model, params: sf.oneshot(
            sf.prune("5.weight", 0.5), params, model=model, batches=[X]
        ),
        lambda model, params: sf.analysis.activations(model, [X], tree=params),
        lambda model, params: sf.analysis.compare(model, pruned(model, params), [X]),
    ],
    ids=["export", "calibration", "activations", "compare"],
)
def test_weights_trained_apart_never_run_on_the_modules_statistics(use, norm, bias):
    model = pretrained(norm, bias)
    with pytest.raises(ValueError, match=r"1\.running_mean.*buffers="):
        use(model, trained_apart(model)[0])


def test_with_their_statistics_they_run_as_they_were_trained():
    model = pretrained()
    params, buffers = trained_apart(model)
    small = {**pruned(model, params), **buffers}
    twin = copy.deepcopy(model)
    sf.load_into(twin, small)
    assert_near(sf.export.module(model, small)(X), twin(X).detach())


def test_counting_sizes_needs_no_statistics():
    model = pretrained()
    assert sf.analysis.layers(model, trained_apart(model)[0])["5.weight"]["parameters"] == 512


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_compressing_in_one_shot_even_twice_needs_no_buffers(norm, dtype):
    model = pretrained(norm).to(dtype)
    data = {"model": model, "batches": [X.to(dtype)]}
    params, _ = sf.oneshot(sf.prune(sf.weights(model), 0.5), sf.params(model), **data)
    tx = sf.quantize(sf.weights(model), INT8)
    small = sf.finalize(tx, *sf.oneshot(tx, params, **data))
    assert sf.analysis.compare(model, small, data["batches"]).summary["output_error"] < 0.6


def test_rescaling_and_casting_are_not_training():
    model = pretrained()
    nn.init.uniform_(model[1].weight, 0.5, 1.5)
    tx = sf.quantize(sf.weights(model), INT8, activations=INT8)
    solver = sf.solvers.smoothquant()
    small = sf.finalize(
        tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[X], solver=solver)
    )
    assert not small["4.weight"].equal(model[4].weight)
    assert sf.analysis.compare(model, small, [X]).summary["output_error"] < 0.05
    halved = {name: leaf.half().float() for name, leaf in sf.params(model).items()}
    assert sf.analysis.compare(model, halved, [X]).summary["output_error"] < 0.01


def test_a_frozen_norm_has_no_statistics_to_lose():
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.ones(8, 1, 1))

        def forward(self, x):
            return x - self.running_mean

    model = pretrained(Frozen)
    assert sf.export.module(model, pruned(model, trained_apart(model)[0]))(X).shape == (32, 4)


def test_folding_starts_from_the_statistics_of_its_parameters():
    model = pretrained()
    params, buffers = trained_apart(model)
    with pytest.raises(ValueError, match="fold_batch_norm as buffers="):
        sf.fold_batch_norm(model, X).init(params)
    explicit, early = sf.fold_batch_norm(model, X, buffers=buffers), sf.fold_batch_norm(model, X)
    states = [explicit.init(params)]
    sf.load_into(model, {**params, **buffers})
    for state in (*states, early.init(params)):
        mean = state["fold_batch_norm"]["layers"]["0.weight"]["mean"]
        assert mean.equal(buffers["1.running_mean"])


@pytest.mark.parametrize("affine", [True, False])
def test_a_folded_norm_computes_what_the_module_does(affine):
    norm, x = nn.BatchNorm1d(4, affine=affine), torch.randn(16, 4)
    for leaf in norm.parameters():
        nn.init.normal_(leaf)
    norm(3 * x + 1)
    assert_near(fold_module(norm).apply(x), norm.eval()(x))
