"""Compressing a parametrized layer, against the same model with no parametrization."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sparsefn as sf
from tests.architectures import tiny
from tests.models.test_weights import X, applied, each_kind, pair, shipped, used_weight

INT3, INT8 = sf.formats.integer(3), sf.formats.integer(8)
WEIGHT_NORMS = ["weight_norm", "weight_norm_by_position", "old_weight_norm"]


def both(model, sparsity=0.5, format=INT3, **schedule):
    weights = sf.weights(model)
    return sf.chain(sf.prune(weights, sparsity, **schedule), sf.quantize(weights, format))


def most_levels(weight):
    return max(len(row.unique()) for row in weight)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("kind", WEIGHT_NORMS)
def test_one_shot_gives_the_weights_of_the_plain_model(kind, calibrated):
    models = pair(kind)
    for model in models:
        data = {"model": model, "batches": [X]} if calibrated else {}
        sf.load_into(model, shipped(model, both(model), **data))
    for at in (0, 2):
        torch.testing.assert_close(*(model[at].weight for model in models), atol=1e-4, rtol=1e-3)


@each_kind
def test_a_solver_beats_the_nearest_weights(kind):
    model = pair(kind)[0]
    solved, nearest = (
        shipped(model, both(model), model=model, batches=[X]),
        shipped(model, both(model)),
    )
    assert (applied(model, solved) - model(X)).norm() < (applied(model, nearest) - model(X)).norm()


@pytest.mark.parametrize("attached", [False, True])
@each_kind
def test_training_ships_the_zeros_and_levels_that_it_ran_on(kind, attached):
    model = pair(kind)[0]
    tx = both(model, 0.875, start=1, end=3)
    if attached:
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        with sf.attach(tx, model, optimizer) as handle:
            for _ in range(5):
                optimizer.zero_grad()
                model(X).square().mean().backward()
                optimizer.step()
            out, small = model(X), handle.finalize()
        assert model(X).isfinite().all()
    else:

        def run(params, x):
            return torch.func.functional_call(model, params, x)

        tx, params = sf.chain(sf.adamw(0.02), tx), sf.params(model)
        state = tx.init(params)
        step = sf.make_step(lambda p, x: run(p, x).square().mean(), tx, compile=False)
        for _ in range(5):
            params, state, _ = step(params, state, X)
        out = tx.apply(run, state)(params, X)
        small = sf.finalize(tx, params, state, buffers=sf.buffers(model))
    assert torch.equal(applied(model, small), out)
    sf.load_into(model, small)
    torch.testing.assert_close(model(X), out)
    assert int((used_weight(model) == 0).sum()) == 336
    assert most_levels(used_weight(model)) <= 8


@each_kind
def test_an_attached_pruner_ranks_the_real_weights(kind):
    model, plain = pair(kind)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with sf.attach(sf.prune(sf.weights(model), 0.875), model, optimizer):
        model(X).sum().backward()
        optimizer.step()
        assert model(X).isfinite().all()
    sizes = plain[0].weight.abs()
    assert torch.equal(used_weight(model) != 0, sizes > sizes.flatten().kthvalue(336).values)


def test_one_shot_under_spectral_norm_is_not_taken_for_training():
    model = nn.Sequential(
        parametrizations.spectral_norm(nn.Conv1d(8, 8, 3)), nn.BatchNorm1d(8), nn.Conv1d(8, 4, 1)
    ).eval()
    tx = sf.prune(sf.weights(model, include="2.*"), 0.5)
    params, _ = sf.oneshot(tx, sf.params(model), model=model, batches=[X])
    assert sf.sparsity(params, "2.weight") == 0.5


def test_awq_leaves_a_parametrized_layer_unscaled():
    model = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12), nn.LayerNorm(12), nn.Linear(12, 4))
    parametrizations.weight_norm(model[1])
    tx = sf.quantize(sf.weights(model), INT3)
    small = shipped(model, tx, model=model, batches=[X], solver=sf.solvers.awq())
    assert torch.equal(small["0.weight"], model[0].weight)


def w8a8(model):
    tx = sf.chain(both(model, format=INT8), sf.quantize_activations(sf.weights(model), INT8))
    return shipped(model, tx, model=model, batches=[X])


@each_kind
def test_an_exported_module_holds_the_real_weight(kind):
    model = pair(kind)[0]
    small = w8a8(model)
    fast = sf.export.module(model, small, exact=True)
    assert list(sf.export.kernels(fast).column("kernel")) == ["0.weight", "2.weight"]
    torch.testing.assert_close(fast(X), applied(model, small), atol=0.01, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weight_norm_by_position", "old_spectral_norm"])
def test_onnx_holds_the_real_weight(kind, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), pair(kind)[0]
    small = w8a8(model)
    sf.export.onnx(model, small, X, tmp_path / "m.onnx", exact=True)
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    (out,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), applied(model, small), atol=0.01, rtol=0.01)


def test_a_folder_holds_the_real_weight_of_a_layer_that_torch_pruned(tmp_path):
    model = tiny("llama")[0]
    layer = model.model.layers[0].mlp.up_proj
    prune.l1_unstructured(layer, "weight", 0.25)
    small = shipped(model, sf.prune(sf.weights(model), 0.5))
    sf.export.huggingface(model, small, tmp_path / "out")
    sf.load_into(model, small)
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.model.layers[0].mlp.up_proj.weight, layer.weight)


def test_an_adapter_that_starts_as_the_identity_is_no_rescaling():
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Parameter(torch.zeros(8, 2)), nn.Parameter(torch.ones(2, 8))

        def forward(self, weight):
            return weight + self.left @ self.right

    layer = nn.utils.parametrize.register_parametrization(nn.Linear(8, 8), "weight", Adapter())
    with pytest.raises(ValueError, match="'weight' is computed by Adapter"):
        sf.weights(layer)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("part", ["weight_v", "weight_g"])
def test_a_pruned_weight_norm_is_not_passed_over(part):
    stacked = prune.l1_unstructured(nn.utils.weight_norm(nn.Linear(4, 4)), part, 0.25)
    model = nn.Sequential(stacked, nn.Linear(4, 64))
    with pytest.raises(ValueError, match=r"exclude='0\.weight_v'"):
        sf.weights(model)
    assert list(sf.weights(model, exclude="0.weight_v")) == ["1.weight"]
    prune.remove(stacked, part)
    assert list(sf.weights(model)) == ["0.weight_v", "1.weight"]
