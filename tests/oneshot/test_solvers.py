import itertools

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.architectures import MODELS, tiny
from tests.contract.laws import through_a_file
from tests.support import INT4, INT8, assert_near, assert_same, zeros

S, P, F = sf.solvers, sf.patterns, sf.formats
PRUNERS = {
    "fast": S.refit("fast"),
    "default": S.refit(),
    "sparsegpt": S.sparsegpt(),
    "wanda": S.wanda(),
}
SOLVERS = {**PRUNERS, "thorough": S.refit("thorough"), "gptq": S.gptq()}
TWO_OF_FOUR = P.n_of_m(2, 4)


def correlated(rows, inputs):
    mixing = torch.eye(inputs) + torch.randn(inputs, 3) @ torch.randn(3, inputs) / 2
    return torch.randn(rows, inputs) @ mixing * torch.logspace(-1, 0.5, inputs)


def solved(model, batches, solver, *links):
    tx = sf.chain(*links)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    small = sf.finalize(tx, *result)
    if solver != S.nearest():  # what was solved is what ships
        assert_near(sf.dense(small), result[0], 1e-6)
    return small


def error(model, small, x):
    return float((sf.call(model, sf.dense(small), {}, x)[0] - model(x)).detach().norm())


def by_the_paper(w, x, order, choose):
    """Optimal Brain Surgeon in float64: settle one input, and invert the Gram matrix of the rest."""
    w, gram = w.double().clone(), x.double().T @ x.double()
    gram += torch.diag(0.01 * gram.diag().mean() + 1e-4 * gram.diag())
    inverses = [gram[order[at:]][:, order[at:]].inverse() for at in range(len(order))]
    for at, inverse in enumerate(inverses):
        lost = w[:, order[at]] - choose(at, w, inverses)
        w[:, order[at:]] -= torch.outer(lost, inverse[0] / inverse[0, 0])
    return w.float()


def test_gptq_equals_the_papers_formula():
    model, x = nn.Linear(40, 6), correlated(200, 40)
    w = model.weight.detach()
    scale, order = w.abs().amax(1) / 7.5, x.square().sum(0).argsort(descending=True)
    expected = by_the_paper(
        w, x, order, lambda at, w, _: (w[:, order[at]] / scale).round().clamp(-8, 7) * scale
    )
    assert_near(
        solved(model, x.chunk(3), S.gptq(), sf.quantize("weight", INT4))["weight"].dense(), expected
    )


def test_sparsegpt_equals_the_papers_formula():
    model, x, kept = nn.Linear(136, 5), correlated(400, 136), torch.ones(5, 136)

    def choose(at, w, inverses):
        if at % 4 == 0:
            costs = torch.stack([w[:, at + k] ** 2 / inverses[at + k][0, 0] for k in range(4)], 1)
            kept.scatter_(1, at + costs.argsort(1)[:, :2], 0)
        return w[:, at] * kept[:, at]

    expected = by_the_paper(model.weight.detach(), x, torch.arange(136), choose)
    leaf = solved(model, [x], S.sparsegpt(), sf.prune("weight", 0.5, pattern=TWO_OF_FOUR))["weight"]
    assert_near(leaf.dense(), expected, 1e-4)


def test_wanda_keeps_each_outputs_best_and_moves_nothing():
    model, x = nn.Linear(20, 6), correlated(50, 20)
    scores = model.weight.abs() * x.norm(dim=0)
    expected = model.weight * (scores > scores.kthvalue(8, 1, True).values)
    assert_same(solved(model, [x], S.wanda(), sf.prune("weight", 0.4))["weight"].dense(), expected)


def test_the_default_mask_is_near_the_best_of_all_masks():
    model, x = nn.Linear(8, 40, bias=False), correlated(20000, 8)
    halves = list(itertools.combinations(range(4), 2))
    subsets = [x[:, [*a, *(4 + i for i in b)]].double() for a in halves for b in halves]
    y = model(x).detach().double()
    least = (
        torch.stack([(s @ (s.pinverse() @ y) - y).square().sum(0) for s in subsets]).amin(0).sum()
    )
    small = solved(model, [x], None, sf.prune("weight", 0.5, pattern=TWO_OF_FOUR))
    assert error(model, small, x) < 1.4 * least.sqrt()


@pytest.mark.parametrize("name", MODELS)
def test_on_any_architecture_the_default_beats_the_papers_and_they_beat_no_data(name):
    model, make_batch, forward = tiny(name)
    weights = sf.weights(
        model, exclude={"resnet": "*embedder*", "vit": "*patch_embeddings*"}.get(name)
    )
    links = sf.prune(weights, 0.5, pattern=TWO_OF_FOUR), sf.quantize(weights, F.integer(4, group=8))
    batches, test = [make_batch(64) for _ in range(4)], make_batch(64)
    errors = []
    for solver in (S.refit(), S.sparsegpt(), S.nearest()):
        small = solved(model, batches, solver, *links)
        errors.append((sf.apply(forward, small)(test) - forward(sf.params(model), test)).norm())
        assert all(
            2 * zeros(small[weight].mask) == small[weight].mask.numel() for weight in weights
        )
    assert errors == sorted(errors)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_an_expert_with_enough_tokens_is_solved_on_its_own(implementation):
    model, make_batch, _ = tiny("mixtral")
    name, batch = "model.layers.0.mlp.experts.gate_up_proj", make_batch(64)
    model.set_experts_implementation(implementation)
    seen = []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(
        lambda _, args: seen.extend(args)
    ):
        model(**batch)
    solver = S.gptq(by_activity=False)
    leaf = solved(model, [batch], solver, sf.quantize(sf.weights(model, include=name), INT4))[name]
    for expert, weight in enumerate(model.get_parameter(name)):
        layer = nn.Linear(16, 64, bias=False)
        layer.weight.data = weight.detach()
        alone = solved(
            layer, [seen[0][(seen[1] == expert).any(1)]], solver, sf.quantize("weight", INT4)
        )
        assert_near(leaf.dense()[expert], alone["weight"].dense())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, padding="same", dilation=2), (4, 9)),
        (nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2), (4, 7, 7)),
        (nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect"), (4, 5, 5)),
        (nn.Conv3d(2, 3, 2), (2, 3, 3, 3)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 4, 4)),
    ],
)
def test_the_gram_matrix_of_a_convolution_gives_the_norm_of_its_output(layer, shape):
    x, found = torch.randn(5, *shape) + 1, []

    def watch(weight, statistics, goal):
        found.append(((weight @ statistics.gram) * weight).sum())
        return S.gptq().solve(weight, statistics, goal)

    solved(layer, [x], S.Solver("watch", watch), sf.quantize(sf.weights(layer), INT8))
    out = sf.call(layer, {"bias": torch.zeros_like(layer.bias)}, {}, x)[0]
    assert_near(found, [out.square().sum()], 1e-4)


@pytest.mark.parametrize("solver", PRUNERS.values(), ids=PRUNERS)
@pytest.mark.parametrize(
    "budget", [sf.budgets.uniform(), sf.budgets.global_threshold(), sf.budgets.erk()]
)
@pytest.mark.parametrize(
    "pattern", [P.unstructured(), P.block(4, 1), P.filters(), P.channels(multiple=2)]
)
def test_every_pattern_and_budget_is_met_exactly(solver, budget, pattern):
    model = nn.Sequential(nn.Linear(140, 16), nn.ReLU(), nn.Linear(16, 8))
    link = sf.prune(sf.weights(model), 0.29, pattern=pattern, budget=budget)
    small, plain = (
        solved(model, [correlated(60, 140)], one, link) for one in (solver, S.nearest())
    )
    for name in sf.weights(model):
        assert zeros(small[name].dense()) == zeros(small[name].mask) == zeros(plain[name].mask)
        tiling = pattern.on(name, small[name].shape, sf.Layout())
        assert_same(
            tiling.pool(small[name].mask.float(), "max"),
            tiling.pool(small[name].mask.float(), "min"),
        )


@pytest.mark.parametrize("solver", [S.refit(), S.gptq()], ids=lambda solver: solver.name)
@pytest.mark.parametrize(
    "format",
    [
        F.integer(3, group=20),
        F.integer(3, symmetric=False),
        F.integer(4, block="tensor", power_of_two=True),
        F.ternary(),
        F.nf4(),
        F.mxfp4(),
        F.nvfp4(),
        F.fp8(),
        F.bfloat16(),
    ],
    ids=str,
)
def test_every_format_gains_over_nearest_rounding_and_survives_a_file(solver, format):
    model, x = nn.Linear(48, 16), correlated(500, 48)
    small, plain = (
        solved(model, [x], one, sf.quantize("weight", format)) for one in (solver, S.nearest())
    )
    assert error(model, through_a_file(small), x) < 0.8 * error(model, plain, x)


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_few_rows_and_dead_inputs_give_a_sensible_result_with_no_extra_zeros(solver, rows):
    model, x = nn.Linear(32, 16), correlated(rows, 32)
    x[:, :20:2] = 0
    links = sf.prune("weight", 0.25), sf.quantize("weight", F.bfloat16())
    small, plain = (solved(model, [x], one, *links) for one in (solver, S.nearest()))
    assert zeros(small["weight"].dense()) == 128
    assert small["weight"].dense().abs().max() < 3 * model.weight.abs().max()
    assert error(model, small, x) < error(model, plain, x) * (
        1.01 if solver.name == "gptq" else 0.5
    )


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(4, 8),
        torch.tensor([[torch.inf, *range(7)], [*range(8)]]),
        1e18 * torch.ones(3, 8),
    ],
)
def test_inputs_that_are_all_zero_infinite_or_huge_leave_the_weight_near_itself(solver, x):
    model = nn.Linear(8, 8)
    small = solved(model, [x], solver, sf.prune("weight", 0.1), sf.quantize("weight", INT8))
    assert (small["weight"].dense() - model.weight).norm() < 0.6 * model.weight.norm()


def mlp():
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)
    )


@pytest.mark.parametrize("outlier", [-1e4, 1e12, 1e30])
@pytest.mark.parametrize("format", [INT4, INT8], ids=str)
def test_the_default_solver_does_not_fit_the_row_of_an_outlier(format, outlier):
    model, clean, x = mlp(), torch.randn(256, 16), torch.randn(512, 16)
    tx, stray = sf.quantize(sf.weights(model), format, activations=INT8), clean.clone()
    stray[70, 3] = outlier

    def distance(rows):
        params, state = sf.oneshot(tx, sf.params(model), model=model, batches=rows.split(64))
        out = tx.apply(lambda params: sf.call(model, params, {}, x)[0], state)(params)
        return (out - model(x)).norm()

    assert distance(stray) < 1.3 * distance(clean)


def test_the_batches_that_are_held_out_do_not_depend_on_their_order():
    model, batches = mlp(), correlated(8 * 32, 16).split(32)
    tx = sf.quantize(sf.weights(model), INT8, activations=F.integer(4))
    first, second = (solved(model, some, None, tx) for some in (batches, batches[::-1]))
    assert_same(sf.dense(first), sf.dense(second))


@pytest.mark.parametrize(
    "solver", [S.refit(), S.refit("thorough"), S.gptq()], ids=lambda solver: solver.name
)
def test_the_zeros_of_a_pruned_checkpoint_are_never_refilled(solver):
    model, x = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8)), correlated(99, 32)
    sf.load_into(model, solved(model, [x], None, sf.prune("*", 0.5, pattern=TWO_OF_FOUR)))
    small = solved(model, [x], solver, sf.quantize("*", F.integer(3, symmetric=False)))
    assert not any(
        small[name].dense()[model.get_parameter(name) == 0].any() for name in sf.weights(model)
    )


@pytest.mark.parametrize("solver", PRUNERS.values(), ids=PRUNERS)
def test_earlier_zeros_are_pruned_first_and_count(solver):
    model, held = nn.Linear(160, 8), torch.rand(8, 160) > torch.linspace(0, 0.6, 160)
    leaf = solved(
        model,
        [correlated(99, 160)],
        solver,
        sf.keep_mask({"weight": held}),
        sf.prune("weight", 0.5),
    )["weight"]
    assert zeros(leaf.dense()) == zeros(leaf.mask) == 640
    assert not leaf.mask[~held].any()


def test_a_score_of_ones_own_keeps_its_mask_and_has_its_survivors_refitted():
    model, x, link = (
        nn.Linear(32, 8),
        correlated(200, 32),
        sf.prune("weight", 0.5, score=sf.scores.random()),
    )
    small, plain = (solved(model, [x], one, link) for one in (None, S.nearest()))
    assert_same(small["weight"].mask, plain["weight"].mask)
    assert error(model, small, x) < 0.5 * error(model, plain, x)


def test_a_shared_layer_is_solved_on_all_of_its_inputs():
    layer, x = nn.Linear(16, 16), correlated(50, 16)
    twice = solved(nn.Sequential(layer, nn.Tanh(), layer), [x], S.gptq(), sf.quantize("*", INT4))
    alone = solved(layer, [x, layer(x).tanh()], S.gptq(), sf.quantize("*", INT4))
    assert_near(twice["0.weight"].dense(), alone["weight"].dense())


def test_a_solver_works_on_folded_weights():
    model, make_batch, forward = tiny("resnet")
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.weight.data.uniform_(-2, 2)
    batch, params = make_batch(64), sf.params(model)
    tx = sf.chain(
        sf.fold_batch_norm(model, batch),
        sf.quantize(sf.weights(model), F.integer(4, block="tensor")),
    )
    results = (
        sf.oneshot(tx, params, model=model, batches=[batch], solver=s) for s in (None, S.nearest())
    )
    ours, plain = (
        (sf.apply(forward, sf.finalize(tx, *r))(batch) - forward(params, batch)).norm()
        for r in results
    )
    assert ours < 0.35 * plain


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit"])
@pytest.mark.parametrize("solver", [S.smoothquant(), S.awq()], ids=lambda solver: solver.name)
def test_rescaling_leaves_the_float_model_as_it_was(name, solver):
    model, make_batch, forward = tiny(name)
    batch, before = make_batch(), sf.params(model)
    tx = sf.quantize(sf.weights(model), INT4, activations=INT8)
    params, _ = sf.oneshot(tx, before, model=model, batches=[batch], solver=solver)
    assert_near(forward(params, batch), forward(before, batch))
    assert any(leaf.ndim == 1 and not leaf.equal(before[n]) for n, leaf in params.items())


def with_outliers():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32))
    model[0].weight.data[::16] = 40
    return model, torch.randn(300, 64)


def test_smoothquant_follows_its_formula():
    model, x = with_outliers()
    tx = sf.quantize("1.*", INT8, activations=INT8)
    params, _ = sf.oneshot(
        tx, sf.params(model), model=model, batches=[x], solver=S.smoothquant(0.75)
    )
    factors = model[0](x).abs().amax(0) ** 0.75 / model[1].weight.abs().amax(0) ** 0.25
    assert_near(params["1.weight"], model[1].weight * factors)


def test_awq_protects_the_weights_of_large_inputs():
    (model, x), tx = with_outliers(), sf.quantize("1.*", INT4)
    results = (
        sf.oneshot(tx, sf.params(model), model=model, batches=[x], solver=s)
        for s in (S.awq(), S.nearest())
    )
    ours, plain = (error(model, sf.finalize(tx, *result), x) for result in results)
    assert ours < 0.85 * plain


@pytest.mark.parametrize(
    ("solver", "link", "message"),
    [
        (S.gptq(), sf.prune("*", 0.5), "needs sf.quantize"),
        (
            S.wanda(),
            sf.prune("*", 0.5, score=sf.scores.random()),
            "needs sf.prune with its default score",
        ),
        (S.smoothquant(), sf.quantize("*", INT8), "needs sf.quantize_activations"),
        (S.awq(), sf.quantize("*", INT8), "can be rescaled"),
        (
            None,
            sf.quantize(sf.Weights({"weight": sf.Layout(transposed=True)}), INT8),
            "does not match its layout",
        ),
    ],
)
def test_what_makes_no_sense_is_refused(solver, link, message):
    with pytest.raises(ValueError, match=message):
        solved(nn.Linear(4, 4), [torch.ones(2, 4)], solver, link)


def test_layer_errors_are_those_that_hooks_measure():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(True), nn.Linear(8, 4)), torch.randn(20, 8)
    small = solved(model, [x], None, sf.prune("*", 0.5))
    errors, before = (
        sf.analysis.compare(model, small, x.chunk(3)).column("output_error"),
        (model[0](x), model(x)),
    )
    sf.load_into(model, small)
    expected = [
        float(((new - old).norm() / old.norm()).detach())
        for new, old in zip((model[0](x), model(x)), before, strict=True)
    ]
    assert errors == pytest.approx(
        dict(zip(["0.weight", "2.weight"], expected, strict=True)), rel=1e-4
    )


def test_owl_spares_the_block_with_outliers_and_keeps_the_total():
    model, x = (
        nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50), nn.Linear(50, 50)),
        torch.randn(99, 50),
    )
    model[1].weight.data[:2] *= 30
    found = sf.analysis.outliers(model, sf.weights(model), [x])
    scores = model[1].weight.abs() * model[0](x).norm(dim=0)
    assert found["1.weight"] == pytest.approx(float((scores > 5 * scores.mean()).float().mean()))
    small = solved(model, [x], None, sf.prune("*", 0.6, budget=sf.budgets.owl(found, 0.08)))
    counts = [zeros(small[name].mask) for name in sf.weights(model)]
    assert (sum(counts), max(counts) - min(counts), max(counts)) == (
        4500,
        pytest.approx(400, abs=1),
        counts[0],
    )


def test_a_failure_on_the_way_leaves_the_model_and_torch_as_they_were():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    solver = S.Solver("broken", lambda *problem: 1 / 0)
    with torch.autocast("cpu"):
        with pytest.raises(ZeroDivisionError) as caught:
            solved(model, [torch.ones(2, 4)] * 2, solver, sf.quantize("*", INT8))
        settings = model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    assert caught.traceback  # it keeps the unfinished coroutines alive
    assert settings == (True, True, True)


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.looped, self.branch = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, branch):
        x /= 255
        x = torch.cat([self.looped(part) for part in x.split(4)])
        return self.head(self.branch(x) if branch else x)


@pytest.mark.parametrize("branch", [False, True])
def test_loops_and_branches_lose_no_rows_and_batches_stay_as_they_were(branch):
    rows, batches = {}, [(torch.ones(4, 4), branch), (torch.ones(40, 4), not branch)]

    def watch(weight, statistics, goal):
        rows[goal.name] = int(statistics.rows)
        return S.refit().solve(weight, statistics, goal)

    solved(
        Irregular(), batches, S.Solver("watch", watch, follows_dense=True), sf.quantize("*", INT8)
    )
    assert rows == {"head.weight": 44, "looped.weight": 44, "branch.weight": 4 if branch else 40}
    assert all(x.eq(1).all() for x, _ in batches)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.full((3, 4), torch.nan), "input of 'weight' is mostly NaN"),
        ({"x": torch.ones(3, 4)}, "does not fit Linear.forward"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        solved(nn.Linear(4, 4), [batch], None, sf.prune("weight", 0.5))


class SquaredGainNorm(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight**2, self.bias)


@pytest.mark.parametrize("norm", [SquaredGainNorm(16), nn.LayerNorm((4, 16))])
def test_a_norm_that_cannot_take_the_factors_is_not_rescaled(norm):
    with pytest.raises(ValueError, match="can be rescaled"):
        solved(
            nn.Sequential(norm, nn.Linear(16, 4)),
            [torch.randn(3, 4, 16)],
            S.awq(),
            sf.quantize("1.*", INT4),
        )


@pytest.mark.parametrize("harmful", [False, True])
def test_at_eight_bits_solved_weights_are_kept_only_if_they_do_better_on_other_batches(harmful):
    model, x = nn.Linear(32, 8), correlated(400, 32)
    solve = (
        (lambda weight, *rest: S.refit().solve(2 * weight, *rest)) if harmful else S.refit().solve
    )
    tx = sf.quantize("weight", INT8, activations=F.float16())
    solver = S.Solver("refit", solve, follows_dense=True)
    params, _ = sf.oneshot(tx, sf.params(model), model=model, batches=x.chunk(8), solver=solver)
    assert params["weight"].equal(model.weight) == harmful
