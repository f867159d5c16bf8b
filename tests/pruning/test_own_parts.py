import pytest
import torch
from torch.func import vmap

import sparsefn as sf
from tests.contract.laws import through_a_file
from tests.support import MODEL, WEIGHTS, assert_same, batch, idle, loss_fn, train, zeros

STAGES = sf.schedules.join([0.25, 0.75, 0.5], [2, 4])


def per_output(scores, sparsity):
    ranks = scores.argsort(dim=1, stable=True).argsort(dim=1)
    return ranks >= (sparsity * scores.shape[1]).round()


def test_a_schedule_is_read_at_each_refresh_and_is_final_at_the_end():
    tx = sf.prune(
        "*", {"a": lambda step: step / 10, "b": 0.5}, end=6, every=2, ramp=sf.ramps.linear()
    )
    params = {"a": torch.randn(4, 5), "b": torch.randn(4, 6)}
    state, counts, targets = tx.init(params), [], []
    for _ in range(8):
        params, state = idle(tx, params, state)
        counts.append((zeros(params["a"]), zeros(params["b"])))
        targets.append(float(sf.metrics(tx, state)["target_sparsity"]))
    assert counts == [(0, 0), (4, 4), (4, 4), (8, 8), (8, 8), (12, 12), (12, 12), (12, 12)]
    assert targets == pytest.approx([(a + b) / 44 for a, b in counts])
    plotted = tx.links["prune"].traits.sparsity_schedules[0](torch.arange(1, 9))
    assert plotted.tolist() == pytest.approx([a / 20 for a, _ in counts])


def test_a_scheduled_pruner_resumes_and_ships_only_its_final_sparsity():
    def chain():
        return sf.chain(sf.sgd(0.1), sf.prune(WEIGHTS, STAGES, end=4, every=1))

    params, state = train(chain(), 3)
    with pytest.raises(ValueError, match="has not finished"):
        sf.finalize(chain(), params, state)
    resumed = train(chain(), 3, *through_a_file([params, state]), first=3)
    assert_same(resumed, train(chain(), 6))
    for result in (resumed, sf.oneshot(chain(), sf.params(MODEL))):
        assert zeros(sf.finalize(chain(), *result)["fc1.weight"].mask) == 64


def test_a_schedule_never_prunes_past_its_n_of_m_pattern():
    tx = sf.prune("w", STAGES, end=4, every=1, pattern=sf.patterns.n_of_m(2, 4))
    params = {"w": torch.randn(4, 8)}
    state = tx.init(params)
    for expected in (8, 16, 16, 16):
        params, state = idle(tx, params, state)
        assert zeros(params["w"]) == expected


def test_schedules_sweep_under_vmap_with_a_mask_function():
    params = {"w": torch.randn(4, 8)}

    def run(final):
        tx = sf.prune("w", sf.schedules.linear(0.0, final, 2), end=2, pattern=per_output)
        return idle(tx, params, tx.init(params))[0]["w"]

    assert list(map(zeros, vmap(run)(torch.tensor([0.5, 1.0])))) == [8, 16]


@pytest.mark.slow
def test_a_schedule_a_mask_function_and_a_named_score_make_one_compiled_graph():
    score = sf.scores.Score(lambda weight, name: weight.abs() ** len(name))
    tx = sf.chain(sf.sgd(0.1), sf.prune(WEIGHTS, STAGES, end=4, pattern=per_output, score=score))
    plain, graphs = sf.make_step(loss_fn, tx, compile=False), []

    def step(params, state, *data):
        grads = torch.func.grad(loss_fn)(params, *data)
        updates, state = tx.update(grads, state, params)
        return sf.apply_updates(params, updates), state, None

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    found = train(tx, 5, step=torch.compile(step, fullgraph=True, backend=backend))
    assert_same(found[1]["prune"]["mask"], train(tx, 5, step=plain)[1]["prune"]["mask"])
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("sparsity", "options", "message"),
    [
        (STAGES, {}, "needs end="),
        (STAGES, {"end": 4, "initial": 0.1}, "leave ramp= and initial= out"),
        (lambda step: step / 2, {"end": 4}, "after 3 updates must be from 0 to 1"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(sparsity, options, message):
    with pytest.raises(ValueError, match=message):
        sf.prune("*", sparsity, **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_mask_function_sees_absolute_scores_as_outputs_by_inputs(transposed):
    w = torch.randn(6, 8)
    expected = w * (w.abs() > w.abs().kthvalue(6, 1, True).values)
    stored = (lambda x: x.T.contiguous()) if transposed else (lambda x: x)
    tx = sf.prune(sf.Weights({"w": sf.Layout(transposed)}), 0.75, pattern=per_output)
    assert_same(sf.oneshot(tx, {"w": stored(w)})[0]["w"], stored(expected))


def test_a_mask_function_gets_each_leafs_share_of_a_global_budget():
    params = {"a": torch.ones(2, 4), "b": torch.full((2, 4), 2.0)}
    tx = sf.prune("*", 0.5, pattern=per_output, budget=sf.budgets.global_threshold(0.75))
    pruned = sf.oneshot(tx, params)[0]
    assert [(pruned[name] == 0).sum(1).tolist() for name in "ab"] == [[3, 3], [1, 1]]


@pytest.mark.parametrize("solver", [sf.solvers.refit(), sf.solvers.sparsegpt(), sf.solvers.wanda()])
def test_solvers_keep_to_a_mask_function(solver):
    tx, x = sf.prune(WEIGHTS, 0.5, pattern=per_output), batch(rows=50)[0]
    params, _ = sf.oneshot(tx, sf.params(MODEL), model=MODEL, batches=[x], solver=solver)
    assert (params["fc1.weight"] == 0).sum(1).tolist() == [4] * 16


def test_a_pattern_that_is_no_mask_function_is_refused():
    with pytest.raises(ValueError, match=r"bool tensor of shape \(2, 4\) for 'w'"):
        sf.oneshot(sf.prune("w", 0.5, pattern=lambda scores, s: scores), {"w": torch.ones(2, 4)})
    with pytest.raises(TypeError, match="result of calling"):
        sf.prune("w", 0.5, pattern=sf.patterns.n_of_m)


def test_both_functions_of_a_score_see_the_name_of_their_leaf():
    tables = {"a": torch.tensor([[1.0, 2.0]]), "b": torch.tensor([[2.0, 1.0]])}
    by_value = sf.scores.Score(lambda weight, name: tables[name])
    by_update = sf.scores.Score(lambda weight, state: state, lambda s, w, g, name: tables[name])
    params = {name: torch.ones(1, 2) for name in tables}
    for score in (by_value, by_update):
        tx = sf.prune("*", 0.5, score=score)
        assert_same(idle(tx, params, tx.init(params))[0], {n: t - 1 for n, t in tables.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("budget", [sf.budgets.uniform(), sf.budgets.global_threshold()])
def test_a_mask_function_can_take_a_quantile(dtype, budget):
    params = {name: torch.arange(1, 9, dtype=dtype).view(2, 4) for name in "ab"}
    tx = sf.prune("*", 0.75, pattern=lambda s, share: s > s.quantile(share), budget=budget)
    assert sf.oneshot(tx, params)[0]["a"].tolist() == [[0, 0, 0, 0], [0, 0, 7, 8]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.prune("*", sf.ramps.linear(), end=4), "goes in ramp="),
        (lambda: sf.prune("*", {"a": [0.2, 0.5]}, end=4), "sf.schedules.join"),
        (lambda: sf.prune("*", "0.5"), "sparsity must be a number"),
        (lambda: sf.prune("*", 0.5, score=lambda w: w), r"sf.scores.Score\(fn\)"),
        (lambda: sf.prune("*", 0.5, pattern=lambda s: s > 0), r"\(scores, sparsity\) -> mask"),
        (lambda: sf.scores.Score(lambda w, grads: w), "'grads'.*'grad'"),
        (lambda: sf.scores.Score(lambda w: w, lambda state, w: w), "update cannot be called"),
    ],
)
def test_a_part_of_the_wrong_form_is_told_the_right_one(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
