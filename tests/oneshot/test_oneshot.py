import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.support import INT8, MODEL, WEIGHTS, assert_same, zeros

STATIC = sf.quantize("*", INT8, activations=INT8, scales=sf.scales.min_max())


def test_schedules_are_skipped_to_their_end():
    tx = sf.chain(sf.prune(WEIGHTS, 0.75, start=50, end=99), sf.quantize(WEIGHTS, INT8, start=99))
    leaf = sf.finalize(tx, *sf.oneshot(tx, sf.params(MODEL)))["fc1.weight"]
    assert (zeros(leaf.mask), leaf.values.dtype) == (96, torch.int8)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_calibration_covers_all_batches_of_a_generator(form):
    data = torch.randn(3, 5, 8)
    tx = sf.chain(
        *(
            sf.quantize(name, INT8, activations=INT8, scales=sf.scales.min_max())
            for name in reversed(list(WEIGHTS))
        )
    )
    _, state = sf.oneshot(tx, sf.params(MODEL), model=MODEL, batches=(form(x) for x in data))
    assert_same(
        state["quantize_activations_1"]["sites"]["fc1.weight"]["range"], torch.stack(data.aminmax())
    )


def test_calibration_runs_in_eval_mode_and_restores_the_model():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(2, eps=1e-12), nn.Linear(2, 2))
    before = sf.buffers(model)
    _, state = sf.oneshot(STATIC, sf.params(model), model=model, batches=[torch.ones(9, 2)])
    assert state["quantize_activations"]["sites"]["2.weight"]["range"].tolist() == [0, 1]
    assert all(module.training for module in model.modules())
    assert_same(sf.buffers(model), before)


def test_a_branch_that_calibration_never_ran_is_named():
    model = nn.Linear(2, 2)
    model.spare = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"'spare\.weight' were never seen"):
        sf.oneshot(STATIC, sf.params(model), model=model, batches=[torch.ones(1, 2)])


def test_activation_scales_need_data():
    with pytest.raises(ValueError, match="model=model, batches=batches"):
        sf.oneshot(STATIC, sf.params(MODEL))


def test_a_layer_that_standardizes_its_weight_is_compressed_without_the_solver():
    class Standardized(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, nn.functional.layer_norm(self.weight, (8,)))

    model = nn.Sequential(Standardized(8, 8), nn.Linear(8, 4))
    tx, data = sf.prune(sf.weights(model), 0.5), {"model": model, "batches": [torch.randn(64, 8)]}
    solved, plain = (sf.oneshot(tx, sf.params(model), **given)[0] for given in (data, {}))
    assert solved["0.weight"].equal(plain["0.weight"])
    assert not solved["1.weight"].equal(plain["1.weight"])
    assert (zeros(solved["0.weight"]), zeros(solved["1.weight"])) == (32, 16)
    with pytest.raises(ValueError, match=r"cannot solve '0\.weight': those layers run"):
        sf.oneshot(tx, sf.params(model), solver=sf.solvers.sparsegpt(), **data)
