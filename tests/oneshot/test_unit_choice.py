"""With calibration data, whole channels and heads go by what they cost the layers that read them."""

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.families import tiny

P, S = sf.patterns, sf.solvers
MAGNITUDE = sf.scores.Score(torch.abs)


def compressed(model, tx, x, solver=None):
    params = sf.params(model)
    return sf.finalize(tx, *sf.oneshot(tx, params, model=model, batches=x.split(64), solver=solver))


@torch.no_grad()
def error(model, small, x):
    """Relative to how much the dense output varies."""
    found = sf.apply(lambda params: sf.call(model, params, {}, x)[0], small)()
    found, wanted = (getattr(out, "logits", out) for out in (found, model(x)))
    return float((found - wanted).norm() / (wanted - wanted.mean(0)).norm())


@torch.no_grad()
def with_twins(bias=True):
    """Units 0 to 3 are large and repeat 4 to 7, 8 to 11 are constant, and the rest are small."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 6, bias=bias))
    first = model[0]
    first.weight[:8] = 2 * first.weight[:4].repeat(2, 1)
    first.weight[8:12], first.bias[8:12] = 0, 1.0
    first.bias[:8] = 0
    model[2].weight.copy_(torch.randn(6, 16).sign())
    return model.eval(), torch.randn(1024, 32)


def pruners(model, x):
    both = {"0.*": P.filters(), "2.*": P.channels()}
    return {
        "groups": sf.prune(sf.channels(model, x[:1]), 0.5),
        "filters": sf.prune("0.weight", 0.5, pattern=P.filters()),
        "channels": sf.prune("2.weight", 0.5, pattern=P.channels()),
        "together": sf.prune("*", 0.5, pattern=both, together=["*"]),
    }


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("how", ["groups", "filters", "channels", "together"])
def test_repeated_and_constant_channels_go_at_next_to_no_cost(how, effort):
    model, x = with_twins()
    small = compressed(model, pruners(model, x)[how], x, S.refit(effort))
    kept = small["2.weight"].mask.any(0) if how == "channels" else small["0.weight"].mask.any(1)
    assert (kept[:4] ^ kept[4:8]).all()
    assert kept[8:].tolist() == [False] * 4 + [True] * 4
    assert error(model, small, torch.randn(256, 32)) < 0.1


def test_a_constant_channel_goes_into_the_bias_of_its_reader():
    model, x = with_twins()
    small = compressed(model, sf.prune("2.weight", 0.25, pattern=P.channels()), x)
    lost = model[2].weight[:, 8:12].sum(1)
    torch.testing.assert_close(small["2.bias"], model[2].bias + lost, atol=0.02, rtol=0)


def test_with_no_bias_to_take_it_one_constant_channel_stays():
    model, x = with_twins(bias=False)
    small = compressed(model, sf.prune(sf.channels(model, x[:1]), 7 / 16), x)
    assert small["2.weight"].mask.any(0)[8:12].sum() == 1
    assert error(model, small, x) < 0.2


@pytest.mark.parametrize("how", ["groups", "filters", "channels"])
def test_a_solver_that_must_keep_to_the_chain_changes_no_other_leaf(how):
    model, x = with_twins()
    small = compressed(model, pruners(model, x)[how], x, S.refit(equalizes=False))
    untouched = {n: leaf for n, leaf in small.items() if isinstance(leaf, torch.Tensor)}
    assert "2.bias" in untouched
    assert all(leaf.equal(model.get_parameter(name)) for name, leaf in untouched.items())


def test_a_score_of_the_users_keeps_its_masks_and_the_readers_are_still_refitted():
    model, x = with_twins()
    tx = sf.prune(sf.channels(model, x[:1]), 0.5, score=MAGNITUDE)
    small, plain = compressed(model, tx, x), compressed(model, tx, x, S.nearest())
    assert small["2.weight"].mask.equal(plain["2.weight"].mask)
    assert error(model, small, x) < error(model, plain, x)


def test_channels_that_an_earlier_pruner_removed_are_the_first_to_go():
    model, x = with_twins()
    groups = sf.channels(model, x[:1])
    at_random = sf.prune(groups, 0.25, score=sf.scores.random(), name="first")
    small = compressed(model, sf.chain(at_random, sf.prune(groups, 0.5)), x)
    assert sf.shrink(model, small, groups)[0].out_features == 8


class Residual(nn.Module):
    def __init__(self):
        super().__init__()

        def conv(inputs, outputs, groups=1):
            layer = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(outputs, momentum=None), nn.ReLU())

        self.stem = conv(3, 16)
        self.block = nn.Sequential(conv(16, 16), conv(16, 16, 16), conv(16, 16, 2))
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Linear(8 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        x = self.up(x + self.block(x)).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 2).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 24, batch_first=True), nn.Linear(24, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def convolutional():
    model, x = Residual(), nn.functional.interpolate(torch.randn(320, 3, 2, 2), 6, mode="bilinear")
    model(x)  # which sets the running statistics
    return model.eval(), x


@torch.no_grad()
def with_decoys(family, layer):
    """Half of each MLP's channels have large weights, and are one and the same."""
    model = tiny(family, torch.float32)
    for name, leaf in model.named_parameters():
        if name.endswith((f"{layer}.weight", "gate_proj.weight")):
            rows = leaf.T if family == "gpt2" else leaf
            rows[::2] = 2 * rows[0]
    return model, torch.randint(3, 60, (128, 12))


CASES = {
    "convolutions": convolutional,
    "recurrent": lambda: (Recurrent().eval(), torch.randn(320, 6, 4)),
    "llama": lambda: with_decoys("llama", "up_proj"),
    "gpt2": lambda: with_decoys("gpt2", "c_fc"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_choice_beats_magnitude_on_other_data_and_shrinks_exactly(name):
    torch.manual_seed(0)
    model, x = CASES[name]()
    groups, (x, unseen) = (
        sf.channels(model, x[:1], include="*mlp*" if name in ("llama", "gpt2") else None),
        (x[:-64], x[-64:]),
    )
    small = compressed(model, sf.prune(groups, 0.5), x)
    refitted = compressed(model, sf.prune(groups, 0.5, score=MAGNITUDE), x)
    assert error(model, small, unseen) < error(model, refitted, unseen)
    narrow = sf.shrink(model, small, groups)  # it checks the outputs
    assert sum(map(torch.numel, narrow.parameters())) < sum(map(torch.numel, model.parameters()))


def test_the_running_statistics_still_describe_the_narrower_model():
    torch.manual_seed(0)
    model, x = convolutional()
    groups = sf.channels(model, x[:1])
    narrow = sf.shrink(model, compressed(model, sf.prune(groups, 0.25), x), groups)
    norms = [module for module in narrow.modules() if isinstance(module, nn.BatchNorm2d)]
    seen = {}
    for norm in norms:
        norm.register_forward_pre_hook(lambda module, args: seen.update({module: args[0]}))
    narrow(x)
    for norm in norms:
        variance, mean = torch.var_mean(seen[norm], (0, 2, 3))
        assert ((mean - norm.running_mean).abs() / norm.running_var.sqrt()).mean() < 0.1
        assert 0.7 < (variance / norm.running_var).median() < 1.2


@pytest.mark.parametrize(
    "pattern", [P.filters(), P.channels(), P.block(1, 2)], ids=lambda p: p.name
)
def test_moved_biases_do_not_pass_for_training_beside_a_batch_norm(pattern):
    torch.manual_seed(0)
    model, x = convolutional()
    small = compressed(model, sf.prune("head.weight", 0.4, pattern=pattern), x)
    assert not small["head.bias"].equal(model.head.bias)
    assert error(model, small, x) < 1


def test_width_and_rounding_in_one_chain_follow_the_original_model():
    model, x = with_twins()
    groups, rounding = sf.channels(model, x[:1]), sf.quantize("*", sf.formats.integer(8))
    small = compressed(model, sf.chain(sf.prune(groups, 0.5), rounding), x)
    assert small["2.weight"].format is not None
    assert error(model, small, x) < 0.1
    assert sf.shrink(model, small, groups)[0].out_features == 8


def test_a_writer_of_a_stream_loses_the_filters_whose_outputs_vary_least():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            x = self.first(x)
            return self.last(x + self.second(x))

    torch.manual_seed(0)
    model, x = Stream(), torch.randn(256, 8) * torch.tensor([0.01] * 4 + [1] * 4)
    with torch.no_grad():
        model.first.weight.copy_(torch.eye(8))
        model.second.weight.copy_(torch.diag(torch.tensor([5.0] * 4 + [1] * 4)))
    small = compressed(model, sf.prune("second.weight", 0.5, pattern=P.filters()), x)
    assert small["second.weight"].mask.any(1).tolist() == [False] * 4 + [True] * 4
