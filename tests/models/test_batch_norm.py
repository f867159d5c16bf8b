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


def stepped(model, *links, rate=1e-4, steps=2, **init):
    """The tree, with no buffers, and the buffers after a few steps that move only matrices."""

    def loss(params, buffers):
        out, buffers = sf.call(model, params, buffers, X)
        return (out - 1).square().mean(), buffers

    tx, params, buffers = sf.chain(sf.adamw(rate), *links), sf.params(model), sf.buffers(model)
    state = tx.init(params, trainable=sf.weights(model), **init)
    step = sf.make_step(loss, tx, has_aux=True, compile=False)
    model.train()
    for _ in range(steps):
        params, state, (_, buffers) = step(params, state, buffers)
    model.eval()
    return sf.finalize(tx, params, state, partial=True), buffers


def with_weight_norm():
    model = pretrained()
    nn.utils.parametrizations.weight_norm(model[0]).parametrizations.weight.original0.data *= 2
    return model


LINKS = {
    "pruned": lambda weights: [sf.prune(weights, 0.5)],
    "int8": lambda weights: [sf.quantize(weights, INT8)],
    "lora": lambda weights: [sf.lora(weights, 2), sf.quantize(weights, INT8)],
    "both": lambda weights: [
        sf.prune(weights, 0.5),
        sf.quantize(weights, sf.formats.integer(6, symmetric=False)),
    ],
}


@pytest.mark.parametrize("build", [pretrained, with_weight_norm])
@pytest.mark.parametrize("links", LINKS.values(), ids=LINKS)
def test_the_least_training_of_matrices_alone_is_noticed_even_in_a_file(links, build, tmp_path):
    model = build()
    small, buffers = stepped(model, *links(sf.weights(model)))
    sf.save(tmp_path / "small.safetensors", small)
    for tree in (small, sf.load(tmp_path / "small.safetensors")):
        with pytest.raises(ValueError, match="buffers="):
            sf.export.module(model, tree)
    assert sf.export.module(model, {**small, **buffers})(X).shape == (32, 4)


@pytest.mark.parametrize("build", [pretrained, with_weight_norm])
@pytest.mark.parametrize("run", [{"rate": 0.0}, {"steps": 0, "step": 7}])
@pytest.mark.parametrize("links", LINKS.values(), ids=LINKS)
def test_steps_that_moved_nothing_are_not_training(links, run, build):
    model = build()
    small, _ = stepped(model, *links(sf.weights(model)), **run)
    with_own = {**small, **sf.buffers(model)}
    assert sf.export.module(model, small)(X).equal(sf.export.module(model, with_own)(X))


@pytest.mark.parametrize("build", [pretrained, with_weight_norm])
def test_a_trained_tree_runs_on_the_module_that_was_trained(build):
    model = build().train()
    tx, optimizer = (
        sf.chain(*LINKS["both"](sf.weights(model))),
        torch.optim.Adam(model.parameters()),
    )
    with sf.attach(tx, model, optimizer) as handle:
        for _ in range(2):
            model(X).square().mean().backward()
            optimizer.step()
        wanted, small = model.eval()(X).detach(), handle.finalize()
    bare = {name: small[name] for name, _ in model.named_parameters()}
    assert bare["5.weight"].trained
    assert_near(sf.export.module(model, bare, exact=True)(X), wanted, 1e-4)


def test_merged_adapters_are_noticed_by_their_values():
    model = pretrained()
    small, _ = stepped(model, sf.lora(sf.weights(model), 2), rate=0.02)
    with pytest.raises(ValueError, match="buffers="):
        sf.export.module(model, small)


@pytest.mark.parametrize("bits", [None, 1, 2])
def test_a_harsh_solver_is_not_training_though_no_vector_can_vouch_for_it(bits):
    model = pretrained(NORMS["no affine"], bias=False)
    weights = sf.weights(model)
    tx = sf.quantize(weights, sf.formats.integer(bits)) if bits else sf.prune(weights, 0.9)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[X]))
    for tree in (small, sf.dense(small)):
        assert sf.export.module(model, tree)(X).shape == (32, 4)


def test_apply_refuses_the_modules_statistics_and_checks_once(monkeypatch):
    model = pretrained()
    small, buffers = stepped(model, sf.prune(sf.weights(model), 0.5))
    predict = sf.apply(lambda params, buffers: sf.call(model, params, buffers, X)[0], small)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"running_mean.*sf\.call"):
            predict({})
    wanted = sf.call(model, sf.dense(small), buffers, X)[0]
    assert predict(buffers).equal(wanted)
    monkeypatch.setattr("sparsefn.models.runner.require_statistics", None)
    assert predict(buffers).equal(wanted)


def test_thresholds_are_not_found_on_the_modules_statistics():
    model = pretrained()
    params, buffers = trained_apart(model)

    def find(buffers):
        def loss(params, x):
            return sf.call(model, params, buffers, x)[0].square().mean()

        return sf.analysis.find_thresholds(loss, params, "5.weight", [X], max_increase=0.1)

    with pytest.raises(ValueError, match="running_mean"):
        find({})
    assert find(buffers)["5.weight"] > 0
