import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.export.cases import INT8, cnn, compressed, error, logits, reference, with_statistics
from tests.support import assert_same, train


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def attention(m, x):
    q, k, v = m.qkv(x).view(*x.shape[:2], 3, m.num_heads, 4).permute(2, 0, 3, 1, 4)
    return m.out(((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))


def gated(m, x):
    gate, up = m.a(x).chunk(2, -1)
    return m.b(F.silu(gate) * up)


def written_into(m, x):
    y = m.a(x)
    y[..., :2] += 1
    return m.c(m.b(y).relu())


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class OffsetRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), 0.1

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (1 + self.weight)


def sliced_attention(m, x):
    y, width = m.qkv(x), 4 * m.num_heads
    parts = (y[..., :width], *y[..., width:].chunk(2, -1))
    q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
    mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return m.out(mixed.transpose(1, 2).flatten(2))


def response_norm(m, x):
    y = F.gelu(m.a(x))
    sizes = y.norm(dim=1, keepdim=True)
    return m.b(y + m.gain * (y * (sizes / (sizes.mean(-1, keepdim=True) + 1e-6))))


def packed(m, x):
    lengths = [x.shape[1] - at for at in range(len(x))]
    sequences = nn.utils.rnn.pack_padded_sequence(m.a(x), lengths, True, enforce_sorted=False)
    return m.b(m.norm(nn.utils.rnn.pad_packed_sequence(m.rnn(sequences)[0], True)[0]))


def stepped(m, x):
    states = [None]
    for now in x.unbind(1):
        states.append(m.cell(now, states[-1]))
    return m.b(torch.stack([hidden for hidden, _ in states[1:]], 1))


IMAGE, TOKENS = (2, 3, 6, 6), (2, 5, 6)
# By name: the model, its input, and the shapes that half of its channels leave.
CASES = {
    "concatenation": lambda: (
        Wired(
            lambda m, x: m.c(m.norm(torch.cat([m.a(x), x, m.b(x)], 1))),
            a=conv(3, 4),
            b=conv(3, 8),
            norm=nn.BatchNorm2d(15),
            c=conv(15, 2),
        ),
        IMAGE,
        {"c.weight": (2, 9, 3, 3), "norm.running_var": (9,)},
    ),
    "pixel shuffles": lambda: (
        nn.Sequential(
            conv(3, 16), nn.PixelShuffle(2), conv(4, 6), nn.PixelUnshuffle(2), conv(24, 2)
        ),
        IMAGE,
        {"0.weight": (8, 3, 3, 3), "2.weight": (3, 2, 3, 3), "4.weight": (2, 12, 3, 3)},
    ),
    "glu": lambda: (
        nn.Sequential(conv(3, 12), nn.GLU(1), conv(6, 2)),
        IMAGE,
        {"0.weight": (6, 3, 3, 3), "2.weight": (2, 3, 3, 3)},
    ),
    "a subclass of LayerNorm": lambda: (
        nn.Sequential(conv(3, 8), ChannelsFirstNorm(8), conv(8, 2)),
        IMAGE,
        {"1.weight": (4,)},
    ),
    "response norm": lambda: (
        Wired(
            response_norm, a=nn.Linear(6, 8), gain=nn.Parameter(torch.randn(8)), b=nn.Linear(8, 2)
        ),
        TOKENS,
        {"gain": (4,)},
    ),
    "packed gru": lambda: (
        Wired(
            packed,
            a=nn.Linear(6, 4),
            rnn=nn.GRU(4, 8, 2, bidirectional=True),
            norm=nn.LayerNorm(16),
            b=nn.Linear(16, 2),
        ),
        TOKENS,
        {"rnn.weight_ih_l0": (12, 2), "rnn.weight_ih_l1_reverse": (12, 8), "b.weight": (2, 8)},
    ),
    "projected lstm": lambda: (
        Wired(lambda m, x: m.b(m.rnn(x)[0]), rnn=nn.LSTM(6, 8, 2, proj_size=4), b=nn.Linear(4, 2)),
        TOKENS,
        {"rnn.weight_hh_l1": (16, 2), "rnn.weight_hr_l0": (2, 4)},
    ),
    "lstm cell": lambda: (
        Wired(stepped, cell=nn.LSTMCell(6, 8), b=nn.Linear(8, 2)),
        TOKENS,
        {"cell.weight_hh": (16, 4)},
    ),
    "depthwise": lambda: (
        nn.Sequential(conv(3, 8), nn.PReLU(8), conv(8, 16, groups=8), nn.Hardswish(), conv(16, 2)),
        IMAGE,
        {"2.weight": (8, 1, 3, 3), "4.weight": (2, 8, 3, 3)},
    ),
    "grouped": lambda: (
        nn.Sequential(conv(3, 8), conv(8, 12, groups=2), nn.Sigmoid(), conv(12, 2)),
        IMAGE,
        {"1.weight": (6, 2, 3, 3)},
    ),
    "transposed": lambda: (
        nn.Sequential(
            conv(3, 8),
            nn.ConvTranspose2d(8, 12, 2, groups=2),
            nn.Upsample(scale_factor=2),
            conv(12, 2),
        ),
        IMAGE,
        {"1.weight": (4, 3, 2, 2)},
    ),
    "flattening": lambda: (
        nn.Sequential(
            conv(3, 8),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(72, 6),
            nn.Dropout(),
            nn.Linear(6, 2),
        ),
        IMAGE,
        {"3.weight": (3, 36)},
    ),
    "group norm": lambda: (
        nn.Sequential(
            conv(3, 8), nn.GroupNorm(4, 8), nn.InstanceNorm2d(8, affine=True), conv(8, 2)
        ),
        IMAGE,
        {"1.weight": (4,)},
    ),
    "squeeze and excite": lambda: (
        Wired(
            lambda m, x: m.d(
                (y := m.a(x)) * m.c(m.b(y.mean((2, 3))).relu()).sigmoid()[..., None, None]
            ),
            a=conv(3, 8),
            b=nn.Linear(8, 4),
            c=nn.Linear(4, 8),
            d=conv(8, 2),
        ),
        IMAGE,
        {"b.weight": (2, 4), "c.weight": (4, 2)},
    ),
    "layer norm": lambda: (
        nn.Sequential(
            nn.Linear(6, 8),
            nn.LayerNorm(8),
            nn.GELU(),
            nn.Linear(8, 8),
            nn.RMSNorm(8),
            nn.Linear(8, 2),
        ),
        TOKENS,
        {"3.weight": (4, 4)},
    ),
    "heads": lambda: (
        Wired(attention, qkv=nn.Linear(6, 48), out=nn.Linear(16, 6), num_heads=4),
        TOKENS,
        {"qkv.weight": (24, 6), "out.weight": (6, 8)},
    ),
    "gate": lambda: (
        Wired(gated, a=nn.Linear(6, 16), b=nn.Linear(8, 2)),
        TOKENS,
        {"a.weight": (8, 6)},
    ),
    "a norm of the model's own": lambda: (
        nn.Sequential(nn.Linear(6, 8), OffsetRMSNorm(8), nn.Linear(8, 2)),
        TOKENS,
        {"1.weight": (4,)},
    ),
    "packed queries with shared keys": lambda: (
        Wired(sliced_attention, qkv=nn.Linear(6, 32), out=nn.Linear(16, 6), num_heads=4),
        TOKENS,
        {"qkv.weight": (16, 6), "out.weight": (6, 8)},
    ),
    "picked tokens": lambda: (
        Wired(
            lambda m, x: m.b(m.a(x)[torch.arange(len(x)), x[..., 0].argmax(1)].repeat(2, 2)),
            a=nn.Linear(6, 8),
            b=nn.Linear(16, 2),
        ),
        TOKENS,
        {"b.weight": (2, 8)},
    ),
    "layer scale": lambda: (
        Wired(
            lambda m, x: m.b(m.a(x) * (1 + m.gain)),
            a=nn.Linear(6, 8),
            b=nn.Linear(8, 2),
            gain=nn.Parameter(torch.rand(8)),
        ),
        TOKENS,
        {"gain": (4,)},
    ),
}


def shrunk(model, example, batch, sparsity=0.5, **options):
    before, groups = copy.deepcopy(model.state_dict()), sf.channels(model, example, **options)
    small = compressed(model, sf.prune(groups, sparsity))
    narrow = sf.shrink(model, small, groups)
    assert error(logits(narrow, batch).detach(), reference(model, small, batch)) < 1e-5
    assert_same(model.state_dict(), before)
    return narrow, groups


def size(model):
    return sum(leaf.numel() for leaf in model.parameters())


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_smaller_model_computes_what_the_masked_one_does(name, rows):
    model, shape, expected = CASES[name]()
    narrow, _ = shrunk(
        with_statistics(model), torch.randn(shape)[:rows], torch.randn(3, *shape[1:])
    )
    assert {key: narrow.state_dict()[key].shape for key in expected} == expected


@pytest.mark.parametrize("name", ["layer norm", "a subclass of LayerNorm", "response norm"])
def test_a_model_that_was_shrunk_shrinks_again(name):
    model, shape, _ = CASES[name]()
    x = torch.randn(shape)
    once, _ = shrunk(with_statistics(model), x, x)
    twice, _ = shrunk(once, x, x)
    assert len(next(m for m in twice.modules() if isinstance(m, nn.Linear | nn.Conv2d)).weight) == 2


def test_an_rms_norm_stays_one():
    model = nn.Sequential(nn.Linear(6, 8), nn.RMSNorm(8, eps=0.5), nn.Linear(8, 2))
    norm = shrunk(model, x := torch.randn(TOKENS), x)[0][1]
    assert (type(norm), norm.normalized_shape, norm.eps) == (nn.RMSNorm, (4,), 1.0)


def test_residual_adds_share_channels_and_the_weakest_go():
    model, x = cnn()
    groups = sf.channels(model, x)
    assert list(groups.groups) == ["stem.weight", "blocks.0.first.weight", "blocks.1.first.weight"]
    assert "blocks.1.other.bias" in groups.groups["stem.weight"].members
    assert shrunk(model, x[:1], x)[0].head.in_features == 100

    model = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2))
    norms = torch.cat([model[0].weight, model[0].bias[:, None], model[1].weight.T], 1).norm(dim=1)
    narrow, _ = shrunk(model, torch.randn(1, 3), torch.randn(4, 3))
    assert_same(narrow[0].weight, model[0].weight[norms.topk(3).indices.sort().values])


@pytest.mark.parametrize(
    ("wiring", "cause"),
    [
        (lambda m, x: m.c(m.b(m.a(x).cumsum(-1))), "cumsum, which cannot be followed"),
        (lambda m, x: m.c(m.b(m.a(x).softmax(-1))), "softmax works across them"),
        (lambda m, x: m.c(m.b(m.a(x).view(-1, 6))), "code fixes their number"),
        (lambda m, x: m.c(m.b(m.a(x) + x)), "an activation that cannot lose them"),
        (lambda m, x: m.c(m.b(F.layer_norm(m.a(x), (6,)))), "code fixes their number"),
        (lambda m, x: m.c(m.b((y := m.a(x)) / y.mean(-1, True))), "mean works across them"),
        (lambda m, x: m.c(m.b((y := m.a(x)) - y.mean(-1, True))), "mean works across them"),
        (lambda m, x: m.c(m.b(m.a(x)[..., :1] * x)), "slice works across"),
        (lambda m, x: m.c(m.b(F.linear(x, m.a.weight, 2 * m.a.bias))), "bias is computed"),
        (written_into, "slice works across"),
    ],
)
def test_what_cannot_be_followed_is_left_alone_and_reported(wiring, cause):
    model, x = (
        Wired(wiring, a=nn.Linear(6, 6), b=nn.Linear(6, 8), c=nn.Linear(8, 2)),
        torch.randn(TOKENS),
    )
    narrow, groups = shrunk(model, x, x)
    assert cause in groups.skipped["a.weight"]
    assert narrow.b.weight.shape == (4, 6)


@pytest.mark.parametrize("name", architectures.MODELS)
def test_real_architectures(name):
    model, make_batch, _ = architectures.tiny(name)
    narrow, groups = shrunk(model, make_batch(1), make_batch(3))
    assert size(narrow) < 0.9 * size(model)
    if name in ("gpt2", "bert", "vit"):
        assert sum(group.number == 2 for group in groups.groups.values()) == 2  # the heads


@pytest.mark.parametrize(
    ("name", "include"),
    [("llama", None), ("resnet", None), ("gpt2", "*mlp*"), ("bert", "*intermediate*")],
)
def test_transformers_reloads_the_smaller_shape(name, include, tmp_path):
    model, make_batch, _ = architectures.tiny(name)
    if name == "llama":
        sizes = {
            **architectures.DECODER,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "use_cache": True,
        }
        model = type(model)(type(model.config)(**sizes)).eval()
    batch = make_batch()
    narrow, _ = shrunk(model, make_batch(1), batch, include=include)
    narrow.save_pretrained(tmp_path)
    assert_same(logits(type(model).from_pretrained(tmp_path), batch), logits(narrow, batch))
    if name == "llama":
        assert (narrow.config.num_key_value_heads, model.config.num_key_value_heads) == (1, 2)


def test_a_shape_that_no_config_describes_is_not_exported(tmp_path):
    model, make_batch, _ = architectures.tiny("bert")
    narrow, _ = shrunk(model, make_batch(1), make_batch())
    with pytest.raises(ValueError, match="config does not describe"):
        sf.export.huggingface(narrow, sf.params(narrow), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"budget": sf.budgets.global_threshold()},
        {"score": sf.scores.gradient_sensitivity()},
        {"pattern": sf.patterns.filters(multiple=4)},
    ],
)
def test_channels_go_gradually_in_training(options):
    from tests.support import MODEL, batch

    groups = sf.channels(MODEL, batch()[0])
    tx = sf.chain(sf.adamw(1e-2), sf.prune(groups, 0.7, end=4, every=1, **options))
    narrow = sf.shrink(MODEL, sf.finalize(tx, *train(tx, 6)), groups)
    assert narrow.fc1.out_features == (4 if "pattern" in options else 5)


def test_a_solver_refits_what_reads_the_channels():
    model, x = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3)), torch.randn(256, 4)
    groups = sf.channels(model, x)
    tx = sf.prune(groups, 0.5)
    plain, solved = (
        sf.shrink(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data)), groups)
        for data in ({}, {"model": model, "batches": [x]})
    )
    with torch.no_grad():
        assert error(solved(x), model(x)) < 0.5 * error(plain(x), model(x))


def test_sparsity_by_group():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)), torch.randn(2, 4)
    assert shrunk(model, x, x, {"0.*": 0.25, "*": 0.75})[0][1].weight.shape == (2, 6)
    assert shrunk(model, x, x, exclude="0.*")[0][1].weight.shape == (4, 8)


def test_mistakes_are_named():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(2, 4)
    groups = sf.channels(model, x)
    with pytest.raises(ValueError, match="no whole channel"):
        sf.shrink(model, sf.params(model), groups)
    with pytest.raises(ValueError, match="bring their own pattern"):
        sf.prune(groups, 0.5, pattern=sf.patterns.n_of_m(2, 4))
    tx = sf.chain(sf.prune(groups, 0.5), sf.quantize(sf.weights(model), INT8, activations=INT8))
    with pytest.raises(ValueError, match="Shrink first"):
        sf.shrink(model, compressed(model, tx, x), groups)
    with pytest.raises(ValueError, match=r"(?s)no channels.*model's output"):
        sf.channels(model[0], x)


def test_one_fixed_group_leaves_its_neighbours_free():
    blocks = nn.Sequential(*(nn.Sequential(conv(4, 4), nn.GroupNorm(2, 4)) for _ in range(6)))
    model = Wired(
        lambda m, x: m.head(m.blocks(x).view(-1, 16)), blocks=blocks, head=nn.Linear(16, 2)
    )
    assert len(sf.channels(model, torch.randn(1, 4, 2, 2)).groups) == 5


def test_a_head_that_only_training_runs_shrinks_too():
    def wiring(m, x):
        return (m.b(y), m.aux(y)) if (y := m.a(x)) is not None and m.training else m.b(y)

    model, x = (
        Wired(wiring, a=nn.Linear(6, 8), b=nn.Linear(8, 2), aux=nn.Linear(8, 3)).eval(),
        torch.randn(2, 6),
    )
    assert shrunk(model, x, x)[0].train()(x)[1].shape == (2, 3)


def test_an_output_that_hides_its_tensors_is_refused():
    model = Wired(lambda m, x: types.SimpleNamespace(logits=m.a(x)), a=nn.Linear(6, 8))
    with pytest.raises(ValueError, match="a SimpleNamespace"):
        sf.channels(model, torch.randn(1, 6))


def test_the_example_may_end_with_labels():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(6, 4)
    groups = sf.channels(model, [x, torch.arange(6)])
    assert sf.shrink(model, compressed(model, sf.prune(groups, 0.5)), groups)[2].in_features == 4


def test_a_model_that_returns_only_classes_is_checked_too():
    def wiring(self, x):
        hidden = self.a(x)
        return self.b(hidden * (hidden.shape[1] - 6)).argmax(1)

    model = Wired(wiring, a=nn.Linear(4, 8), b=nn.Linear(8, 5))
    groups = sf.channels(model, torch.randn(32, 4))
    with pytest.raises(ValueError, match="its output differs"):
        sf.shrink(model, compressed(model, sf.prune(groups, 0.5)), groups)


def test_a_mismatch_names_the_layer():
    def wiring(m, x):
        hidden = m.b(m.a(x).relu())
        return m.d(m.c(hidden / hidden.shape[1]).relu())

    model = Wired(wiring, **{name: nn.Linear(8, 8) for name in "abcd"})
    groups = sf.channels(model, torch.randn(4, 8))
    with pytest.raises(ValueError, match=r"come from 'b.weight'\. .*exclude=\['b.weight'\]"):
        sf.shrink(model, compressed(model, sf.prune(groups, 0.5)), groups)


def test_boxes_whose_scores_tie_may_change_places():
    def wiring(m, x):
        boxes = m.b(hidden := m.a(x))
        order = torch.arange(len(x)).roll(hidden.shape[1])  # as rounding would break the ties
        return {"boxes": boxes[order], "labels": torch.zeros(len(x), dtype=torch.long)}

    model = Wired(wiring, a=nn.Linear(4, 8), b=nn.Linear(8, 4))
    groups = sf.channels(model, torch.randn(20, 4))
    assert sf.shrink(model, compressed(model, sf.prune(groups, 0.5)), groups).b.in_features == 4


def test_a_layer_whose_channels_are_all_pruned_keeps_one():
    layers = {
        "a": nn.Linear(6, 2),
        "b": nn.Linear(6, 6),
        "c": nn.Linear(6, 8),
        "d": nn.Linear(8, 2),
    }
    model = Wired(lambda m, x: m.d(torch.cat([m.a(x), m.b(x)], -1) + m.c(x)), **layers)
    with torch.no_grad():
        for weakest in (model.a.weight, model.c.weight[:2], model.d.weight[:, :2]):
            weakest *= 0.01
    assert shrunk(model, x := torch.randn(2, 6), x)[0].a.out_features == 1


def test_a_layer_that_standardizes_its_weight_is_reported():
    def wiring(m, x):
        return m.c(m.b(F.linear(x, m.a.weight / m.a.weight.std(1, keepdim=True))))

    model = Wired(wiring, **{name: nn.Linear(6, 6) for name in "abc"})
    assert "not used as it is stored" in sf.channels(model, torch.randn(2, 6)).skipped["a.weight"]


def test_an_example_that_gives_only_nan_checks_nothing():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    groups = sf.channels(model, torch.full((1, 4), torch.nan))
    with pytest.raises(ValueError, match="all NaN"):
        sf.shrink(model, compressed(model, sf.prune(groups, 0.5)), groups)
