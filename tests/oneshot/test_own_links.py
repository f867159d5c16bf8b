import copy

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.support import INT4, INT8, assert_near, assert_same, zeros
from tests.test_docs import ROOT, program

S = sf.solvers
TWO_OF_FOUR = sf.patterns.n_of_m(2, 4)


@pytest.fixture
def layer():
    return nn.Linear(16, 8), torch.randn(256, 4) @ torch.randn(4, 16) + 0.1 * torch.randn(256, 16)


def compressed(layer, *links, solver=None):
    (model, x), tx = layer, sf.chain(*links)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=[x], solver=solver)
    return sf.finalize(tx, *result)


def error(layer, small):
    model, x = layer
    return float((x @ (sf.dense(small)["weight"] - model.weight.detach()).T).norm())


def link(init=lambda params: {}, update=lambda updates, state, params: (updates, state), **hooks):
    return sf.Transform(init, update, name="mine", **hooks)


def larger_half(params):
    return {"mask": {"weight": params["weight"].abs() > params["weight"].abs().median()}}


def keep_all(params):
    return {"mask": {"weight": torch.ones_like(params["weight"], dtype=torch.bool)}}


def pruner(init=keep_all, **hooks):
    return link(init, masks=lambda state: state["mask"], **hooks)


def half(params, state):
    return {"weight": sf.MaskTarget(0.5)}


def taking_solved(params, state, solved):
    return {"mask": {**larger_half(params)["mask"], **solved}}


def quantizer(oneshot):
    def fit(params):
        tiles = sf.Layout().tile(params["weight"], INT4.block)
        return INT4.cover(tiles.amin(4, True), tiles.amax(4, True))

    def view(params, grid):
        tiles = sf.Layout().tile(params["weight"], INT4.block)
        return {"weight": INT4.round(tiles, grid).view_as(params["weight"])}

    return link(fit, view=view, problem=lambda *_: {"weight": sf.GridTarget(INT4)}, oneshot=oneshot)


@pytest.mark.parametrize("solver", [None, S.sparsegpt(), S.wanda(), S.nearest()])
def test_a_pruner_of_ones_own_gets_what_prune_gets_from_a_solver(layer, solver):
    own = pruner(problem=half, oneshot=taking_solved)
    expected = compressed(layer, sf.prune("weight", 0.5), solver=solver)
    assert_same(sf.dense(compressed(layer, own, solver=solver)), sf.dense(expected))


@pytest.mark.parametrize("keep", [lambda grid: grid, copy.deepcopy])
def test_a_quantizer_of_ones_own_gets_what_quantize_gets_from_a_solver(layer, keep):
    own = quantizer(lambda params, state, solved: keep(solved.get("weight", state)))
    expected = compressed(layer, sf.quantize("weight", INT4), solver=S.gptq())
    assert_near(sf.dense(compressed(layer, own, solver=S.gptq())), sf.dense(expected))


def test_masks_with_no_problem_are_held_and_their_layer_is_refitted(layer):
    mask = larger_half(sf.params(layer[0]))["mask"]
    late = pruner(oneshot=lambda params, state: larger_half(params))
    for own in (pruner(larger_half), late, sf.keep_mask(mask)):
        small = compressed(layer, own)
        assert_same(small["weight"].mask, mask["weight"])
        assert error(layer, small) < 0.5 * error(layer, compressed(layer, own, solver=S.nearest()))


def test_a_pruner_can_rank_by_what_it_observes(layer):
    def oneshot(params, state, observe):
        seen = observe({"weight": lambda x: (x, x.square().sum(0))}, torch.add)
        return larger_half({"weight": params["weight"] * seen["weight"]})

    expected = larger_half({"weight": layer[0].weight * layer[1].square().sum(0)})["mask"]
    assert_same(compressed(layer, pruner(oneshot=oneshot))["weight"].mask, expected["weight"])


def test_keep_zeros_asks_for_no_refit(layer):
    layer[0].weight.data[:, ::2] = 0
    assert_same(sf.dense(compressed(layer, sf.keep_zeros("weight"))), sf.params(layer[0]))


def counting(updates, state, params):
    return updates, {**state, "step": state["step"] + 1}


def halving(updates, state, params):
    kept = larger_half(params)["mask"]["weight"]
    return {**updates, "weight": updates["weight"].where(kept, -params["weight"])}, state


def late_rounder(start):
    def view(params, state):
        return {"weight": params["weight"].where(state["step"] < start, params["weight"].sign())}

    return link(lambda params: {"step": torch.tensor(0)}, counting, stage="quantize", view=view)


def test_a_view_that_acts_from_the_start_needs_no_oneshot_hook(layer):
    small = sf.dense(compressed(layer, late_rounder(0)))
    assert_same(small["weight"], layer[0].weight.detach().sign())


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("own", "message"),
    [
        (pruner(), "no oneshot hook, and its first masks prune nothing"),
        (
            pruner(
                lambda params: {**larger_half(params), "step": torch.tensor(0)}, update=counting
            ),
            "no oneshot hook, and its updates change its state",
        ),
        (pruner(problem=half, oneshot=lambda params, state: state), "prunes 0.0% where 50.0%"),
        (link(update=halving, stage="prune"), "no oneshot hook, and it acts only on updates"),
        (late_rounder(5), "no oneshot hook, and its first view changes nothing"),
        (
            link(stage="quantize", probes=lambda *_: {}, observe=lambda state, seen: state),
            "no oneshot hook, and it observes activations only in training",
        ),
        (link(problem=half), "gives no mask"),
        (link(problem=lambda *_: {"weight": sf.GridTarget(INT4)}), "no view"),
        (link(problem=lambda *_: {"weight": 0.5}), "must return a dict"),
    ],
)
def test_a_link_that_would_leave_the_model_dense_is_refused(layer, own, message, calibrated):
    data = {"model": layer[0], "batches": [layer[1]]} if calibrated else {}
    with pytest.raises(ValueError, match=f"mine.*{message}"):
        sf.oneshot(own, sf.params(layer[0]), **data)


def test_a_link_that_ignores_the_solvers_choice_is_refused(layer):
    with pytest.raises(ValueError, match="its mask is not the solver's"):
        compressed(layer, pruner(problem=half, oneshot=lambda params, state: larger_half(params)))
    with pytest.raises(ValueError, match="not on the solver's grid"):
        compressed(layer, quantizer(lambda params, state: state))


def test_a_view_that_changes_nothing_does_not_hide_a_quantizer(layer):
    same = link(view=lambda params, state: {"weight": params["weight"].clamp(-9, 9)})
    rounding = sf.quantize("weight", INT4)
    expected = sf.dense(compressed(layer, rounding, solver=S.gptq()))
    for before in (same, sf.lora("weight", 2)):
        assert_same(sf.dense(compressed(layer, before, rounding, solver=S.gptq())), expected)


def test_a_solver_works_back_from_a_view_only_if_it_rescales(layer):
    def doubling(**options):
        return link(view=lambda params, state: {"weight": 2 * params["weight"]}, **options)

    rounding = sf.quantize("weight", INT4)
    with pytest.raises(ValueError, match=r"gptq cannot round 'weight'.*view of mine"):
        compressed(layer, doubling(), rounding, solver=S.gptq())
    small = compressed(layer, doubling(traits=sf.Traits(rescales=True)), rounding, solver=S.gptq())
    expected = compressed(layer, rounding, solver=S.gptq())
    assert_near(small["weight"].dense(), 2 * expected["weight"].dense())


@pytest.mark.parametrize("solver", [None, S.sparsegpt()])
def test_keep_zeros_after_a_pruner_keeps_the_solvers_mask(layer, solver):
    links = sf.prune("weight", 0.5), sf.keep_zeros("weight"), sf.quantize("weight", INT4)
    small, expected = (compressed(layer, *some, solver=solver) for some in (links, links[::2]))
    assert_same(small["weight"].mask, expected["weight"].mask)
    assert_same(sf.dense(small), sf.dense(expected))


def test_a_named_solver_that_would_not_run_is_refused(layer):
    table = nn.Embedding(4, 4), torch.arange(4)
    with pytest.raises(ValueError, match=r"wanda cannot choose.*mine masks them"):
        compressed(layer, sf.prune("weight", 0.5), pruner(larger_half), solver=S.wanda())
    with pytest.raises(ValueError, match="refit default has nothing to do"):
        compressed(layer, sf.keep_zeros("weight"), solver=S.refit())
    with pytest.raises(ValueError, match="gptq has nothing to do"):
        compressed(table, sf.quantize("weight", INT4), solver=S.gptq())


def test_links_that_copy_the_weights_start_from_the_compressed_ones(layer):
    def init(params):
        return {"copy": params["weight"].clone()}

    rewind = sf.rewind("weight", every=5, end=10)
    tx = sf.chain(link(init, stage="gradient"), sf.sgd(0.1), rewind, sf.prune("weight", 0.5))
    params, state = sf.oneshot(tx, sf.params(layer[0]), model=layer[0], batches=[layer[1]])
    assert_same([state["mine"]["copy"], state["rewind"]["kept"]["weight"]], [params["weight"]] * 2)


def unpatterned(weight):
    return weight.abs() > weight.abs().median()


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda w, mask, grid: w, "returned a Tensor"),
        (lambda w, mask, grid: S.Solution(w[0], mask), r"shape \(8, 16\) as the weight"),
        (lambda w, mask, grid: S.Solution(w / 0, mask), "NaN or infinity"),
        (lambda w, mask, grid: S.Solution(w), "returned no mask"),
        (lambda w, mask, grid: S.Solution(w * mask, mask.float()), "float32 .* as the mask"),
        (lambda w, mask, grid: S.Solution(w, mask | True), "pruned 0 weights and not 64"),
        (
            lambda w, mask, grid: S.Solution(w * unpatterned(w), unpatterned(w)),
            "outside the pattern",
        ),
        (lambda w, mask, grid: S.Solution(w, mask), "nonzero weights under a mask"),
        (lambda w, mask, grid: S.Solution(w * mask, mask, grid), "not on its grid"),
        (lambda w, mask, grid: S.Solution(w * mask, mask, {}), "grid that lacks 'scale'"),
    ],
)
def test_a_solver_that_misses_its_goal_is_told_how(layer, solve, message):
    solver = S.Solver(
        "mine", lambda w, _, goal: solve(w, goal.select(w), goal.fit(w, None)), chooses_masks=True
    )
    links = sf.prune("weight", 0.5, pattern=TWO_OF_FOUR), sf.quantize("weight", INT4)
    with pytest.raises(ValueError, match=f"solver mine missed its goal for 'weight'.*{message}"):
        compressed(layer, *links, solver=solver)


def test_a_solver_that_returns_no_grid_is_rounded_and_one_with_no_mask_to_choose_is_told(layer):
    def solve(weight, statistics, goal):
        mask = goal.select(weight)
        return S.Solution(weight * mask, mask)

    links = sf.prune("weight", 0.5), sf.quantize("weight", INT4)
    small = compressed(layer, *links, solver=S.Solver("mine", solve, chooses_masks=True))
    assert_same(sf.dense(small), sf.dense(compressed(layer, *links, solver=S.nearest())))
    assert zeros(small["weight"].mask) == 64
    with pytest.raises(ValueError, match="chooses_masks=True"):
        compressed(layer, *links, solver=S.Solver("mine", solve))


def with_other_statistics():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Linear(8, 8))
    model.append(nn.BatchNorm1d(8)).append(nn.Linear(8, 4))
    trained = copy.deepcopy(model)
    for norm in (trained[1], trained[4]):
        norm.running_mean.normal_(), norm.running_var.uniform_(0.1, 3)
    return model, trained, [torch.randn(64, 8)]


@pytest.mark.parametrize("solver", [None, S.smoothquant(then=S.gptq())])
@pytest.mark.parametrize(
    "activations",
    [
        {"dynamic": "token"},
        ({}),
    ],
)
def test_calibration_runs_on_the_given_buffers(solver, activations):
    model, trained, batches = with_other_statistics()
    tx = sf.quantize(sf.weights(model), INT4, activations=INT8, **activations)
    options = {"batches": batches, "solver": solver}
    found = sf.oneshot(tx, sf.params(model), model=model, buffers=sf.buffers(trained), **options)
    assert_same(found, sf.oneshot(tx, sf.params(model), model=trained, **options))


def test_folding_takes_the_given_buffers_with_weights_that_were_trained_apart():
    model, trained, batches = with_other_statistics()
    for leaf in trained.parameters():
        leaf.data.normal_()
    before, params = copy.deepcopy(model.state_dict()), sf.params(trained)
    tx = sf.chain(sf.adamw(0.1), sf.fold_batch_norm(model, batches[0]))
    result = sf.oneshot(tx, params, model=model, batches=batches, buffers=sf.buffers(trained))
    small = sf.dense(sf.finalize(tx, *result, buffers=sf.buffers(trained)))
    assert_same(model.state_dict(), before)
    expected = trained.eval()(batches[0]).detach()
    assert_near(sf.call(model.eval(), small, {}, batches[0])[0], expected, 1e-3)


def test_folding_other_statistics_than_the_given_buffers_is_refused():
    model, trained, batches = with_other_statistics()
    data = {"model": model, "batches": batches, "buffers": sf.buffers(trained)}
    tx = sf.fold_batch_norm(model, batches[0], buffers=sf.buffers(model))
    with pytest.raises(ValueError, match="holds other statistics than buffers="):
        sf.oneshot(tx, sf.params(model), **data)
    tx = sf.fold_batch_norm(model, batches[0], buffers=data["buffers"])
    state = sf.oneshot(tx, sf.params(model), **data)[1]
    assert_same(state["fold_batch_norm"]["layers"]["0.weight"]["mean"], trained[1].running_mean)


@pytest.mark.parametrize(
    ("solver", "target"), [(S.sparsegpt(), "Mask"), (S.wanda(), "Mask"), (S.gptq(), "Grid")]
)
def test_a_solver_with_nothing_to_do_names_the_problem_hook(layer, solver, target):
    with pytest.raises(ValueError, match=f"`problem` hook gives an sf.{target}Target"):
        compressed(layer, pruner(larger_half), solver=solver)


def test_a_solver_of_the_wrong_form_is_told_the_right_one(layer):
    with pytest.raises(TypeError, match=r"Solver\(name, fn\)"):
        compressed(layer, sf.prune("*", 0.5), solver=lambda weight, statistics, goal: None)
    with pytest.raises(TypeError, match=r"\(weight, statistics, goal\)"):
        S.Solver("mine", lambda weight, statistics: None)


@pytest.fixture(scope="module")
def manual():
    names = {}
    exec(program(ROOT / "docs/own-pruner.md"), names)
    return names


@pytest.mark.parametrize("solver", [None, S.gptq(), S.awq(), S.nearest()])
def test_the_manuals_quantizer_keeps_its_own_scales_under_a_solver(manual, solver):
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)), torch.randn(256, 16)
    for clip in (1.0, 4.0):
        tx = manual["quantize_clipped"]("*", clip=clip)
        scale = compressed((model, x), tx, solver=solver)["1.weight"].grid["scale"].flatten()
        expected = clip * model[1].weight.detach().square().mean(1).sqrt() / 7
        torch.testing.assert_close(scale, expected, rtol=0.1, atol=0)


def test_the_manuals_pruner_ships_only_once_it_has_pruned(manual):
    tx, params = manual["prune_outputs"]("w*", 0.5, start=9), {"w": torch.randn(4, 4)}
    with pytest.raises(ValueError, match="before update 9"):
        sf.finalize(tx, params, tx.init(params))
    assert sf.sparsity(sf.finalize(tx, params, tx.init(params), partial=True)) == 0
    assert sf.sparsity(sf.finalize(tx, *sf.oneshot(tx, params))) == 0.5


def test_the_manuals_pruner_finds_the_outputs_of_a_transposed_weight(manual):
    tx = manual["prune_outputs"](sf.Weights({"w": sf.Layout(transposed=True)}), 0.75)
    assert (sf.oneshot(tx, {"w": torch.randn(8, 3)})[0]["w"] != 0).sum(0).tolist() == [2] * 3


def test_a_link_that_resolves_its_selector_compiles_as_one_graph(manual):
    tx, params = manual["quantize_clipped"]("w*"), {"w": torch.randn(4, 4)}
    view = torch.compile(tx.view, fullgraph=True, backend="eager")
    assert_near(view(params, tx.init(params)), tx.view(params, tx.init(params)))
