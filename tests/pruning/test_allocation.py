"""Budgets in the parameters, the FLOPs or the time of a whole model."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsefn as sf
from sparsefn.pruning import allocation, usage
from tests.families import tiny

B = sf.budgets


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)),
        *(nn.Conv2d(32, 100, 3, 2), nn.ReLU(), nn.ConvTranspose2d(100, 64, 2, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return model.eval(), torch.randn(16, 3, 12, 12)


def narrowed(model, x, sparsity, budget, calibrated=False):
    groups = sf.channels(model, x[:1])
    tx = sf.prune(groups, sparsity, budget=budget)
    data = {"model": model, "batches": [x]} if calibrated else {}
    return sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data)), groups)


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x[:1])
    return counter.get_total_flops()


def parameters(model, x):
    return sum(map(torch.numel, model.parameters()))


def widths(narrow):
    return [narrow[at].out_channels for at in (0, 3, 5)]


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("count", [flops, parameters])
def test_the_whole_model_loses_its_share_and_little_more(count, calibrated):
    model, x = network()
    narrow = narrowed(model, x, 0.4, getattr(B, count.__name__)(multiple=1), calibrated)
    assert 0.4 <= 1 - count(narrow, x) / count(model, x) < 0.42


def test_attention_counts_in_the_flops():
    model, x = tiny("llama", torch.float32), torch.randint(3, 60, (2, 48))
    model.set_attn_implementation("eager")
    narrow = narrowed(model, x, 0.35, B.flops(multiple=1, alike=False))
    assert narrow.model.layers[0].self_attn.o_proj.in_features < model.config.hidden_size
    assert 0.35 <= 1 - flops(narrow, x) / flops(model, x) < 0.38


def test_groups_keep_multiples_that_kernels_like_and_stay_within_the_cap():
    model, x = network()
    found = widths(narrowed(model, x, 0.7, B.flops(cap=0.55)))
    assert [width % multiple for width, multiple in zip(found, (8, 16, 16), strict=True)] == [0] * 3
    assert all(new >= 0.45 * old for new, old in zip(found, widths(model), strict=True))


@pytest.mark.parametrize(
    "budget", [B.parameters(), B.global_threshold()], ids=["overall", "global"]
)
def test_with_data_the_cut_falls_where_the_output_depends_least(budget):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = (
                nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(2)
            )

        def forward(self, x):
            return self.loud(x) + self.quiet(x) / 30

    torch.manual_seed(0)
    narrow = narrowed(Branches(), torch.randn(256, 32), 0.3, budget, calibrated=True)
    assert narrow.loud[0].out_features == 32
    assert narrow.quiet[0].out_features < 16


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_of_transformers_keeps_a_shape_that_it_can_load(family, tmp_path):
    model, x = tiny(family, torch.float32), torch.randint(3, 60, (8, 12))
    narrow = narrowed(model, x, 0.3, B.flops())
    narrow.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert parameters(loaded, x) < parameters(model, x)
    torch.testing.assert_close(loaded(x)[0], narrow(x)[0])


def test_a_budget_in_time_goes_by_what_narrower_copies_take(monkeypatch):
    model, x = network()

    def half_is_overhead(models, example):
        return [flops(one, x) + flops(model, x) for one in models]

    monkeypatch.setattr(allocation, "seconds_of", half_is_overhead)
    monkeypatch.setitem(usage._PARTS, "latency", usage._PARTS["flops"])
    narrow = narrowed(model, x, 0.3, B.latency(multiple=1))
    assert 0.59 < 1 - flops(narrow, x) / flops(model, x) < 0.63
    with pytest.raises(ValueError, match=r"at most 0\.4\d* of the model's latency"):
        narrowed(model, x, 0.6, B.latency())


def test_timing_gives_a_share_to_every_group(monkeypatch):
    monkeypatch.setattr(usage, "_SECONDS", 0.0)
    model, x = network()
    timed = usage.usage_of("latency", sf.channels(model, x))
    assert (timed.slopes(torch.zeros(3, dtype=torch.float64)) > 0).all()
    assert min(usage.seconds_of([model], x)) > 0


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_ramps_up_to_the_budget(compiled):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2)
    )
    x, params = torch.randn(16, 8), sf.params(model)
    groups = sf.channels(model, x)
    tx = sf.chain(sf.sgd(0.01), sf.prune(groups, 0.5, end=4, every=2, budget=B.flops(multiple=1)))
    update = (
        torch.compile(tx.update, backend="aot_eager", fullgraph=True) if compiled else tx.update
    )
    state = tx.init(params)
    for _ in range(4):
        updates, state = update({n: torch.ones_like(p) for n, p in params.items()}, state, params)
        params = sf.apply_updates(params, updates)
    narrow = sf.shrink(model, sf.finalize(tx, params, state), groups)
    assert 0.5 <= 1 - flops(narrow, x) / flops(model, x) < 0.53


def test_a_recipe_can_name_the_budget(tmp_path):
    model, x = network()
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "sparsefn: 1\nchain:\n  - prune: {where: channels, sparsity: 0.4, budget: flops}\n"
    )
    tx = sf.recipes.load(path).build(model, example=x[:1])
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    narrow = sf.shrink(model, small, sf.channels(model, x[:1]))
    assert widths(narrow) == widths(narrowed(model, x, 0.4, B.flops()))


def test_what_such_a_budget_cannot_do_is_refused_with_the_fix():
    model, x = network()
    groups = sf.channels(model, x[:1])
    with pytest.raises(ValueError, match=r"out of reach.*at most 0\.\d+ of the model's flops"):
        sf.prune(groups, 0.9, budget=B.flops(cap=0.5))
    with pytest.raises(ValueError, match="takes one sparsity"):
        sf.prune(groups, {"0.weight": 0.5}, budget=B.flops())
    with pytest.raises(ValueError, match=r"needs their groups: sf\.prune\(sf\.channels"):
        sf.prune("*", 0.5, budget=B.parameters()).init(sf.params(model))


def test_the_stages_of_a_resnet_shrink_apart_and_its_config_describes_them(tmp_path):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128, 256], depths=[2, 2, 2])
    model, x = hf.ResNetForImageClassification(config).eval(), torch.randn(2, 3, 32, 32)
    narrow = narrowed(model, x, 0.3, B.flops())
    assert 0.3 <= 1 - flops(narrow, x) / flops(model, x) < 0.36
    narrow.save_pretrained(tmp_path)
    loaded = hf.ResNetForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(x).logits, narrow(x).logits)
