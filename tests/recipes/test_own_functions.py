import functools
import pickle

import jsonschema
import pytest
import torch

import sparsefn as sf
from tests.support import MODEL, WEIGHTS, assert_same, batch, mlp, train, zeros


def halve(where, *, start=0, end=None, by_row=False, **options):
    pattern = sf.patterns.filters() if by_row else sf.patterns.unstructured()
    return sf.prune(where, 0.5, start=start, end=end, pattern=pattern, **options)


def gradual(where, sparsity: float, **options) -> sf.Transform:
    return sf.prune(where, sparsity, **options)


def first_row(where: sf.Weights):
    def init(params):
        rows = {name: torch.arange(len(params[name]))[:, None] > 0 for name in where}
        return {name: kept.expand_as(params[name]).clone() for name, kept in rows.items()}

    return sf.Transform(init, lambda updates, state, params: (updates, state), masks=dict)


def smallest(power: int = 1) -> sf.scores.Score:
    return sf.scores.Score(lambda weight: 1 / (1 + weight.abs()) ** power)


def signs():
    return sf.Transform(lambda params: {}, lambda updates, state, params: (updates, state))


OWN = {function.__name__: function for function in (halve, gradual, first_row, smallest, signs)}
load = functools.partial(sf.recipes.load, functions=OWN)


def test_a_pruner_gets_the_weights_its_times_in_epochs_and_overrides():
    text = "unit: epochs\nchain: [gradual: {sparsity: 0.1, start: 1, end: 2, score: {smallest: {power: 2}}}]"
    recipe = load(text, sparsity=0.5)
    by_hand = sf.chain(sf.adamw(1e-3), sf.prune(WEIGHTS, 0.5, start=2, end=4, score=smallest(2)))
    assert recipe.steps(2) == 4
    assert_same(train(recipe.build(MODEL, 2), 4)[0], train(by_hand, 4)[0])
    assert load(recipe.to_yaml()) == recipe == pickle.loads(pickle.dumps(recipe))


def test_a_joined_pruner_waits_for_its_stage_in_a_torch_loop():
    recipe = sf.recipes.join(sf.recipes.load("{length: 2, chain: []}"), load("chain: [halve]"))
    model, seen = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sf.attach(recipe.build(model), model, optimizer):
        for _ in range(2):
            model(batch()[0]).sum().backward()
            optimizer.step()
            seen.append(zeros(model.fc1.weight))
    assert seen == [0, 64]
    assert recipe.stage("1").functions == OWN


def test_a_link_with_masks_goes_before_the_quantizer():
    tx = load(
        "chain: [quantize: {format: {integer: {bits: 8}}}, first_row: {where: 'fc1.*'}]"
    ).build(MODEL)
    leaf = sf.finalize(tx, *train(tx, 1))["fc1.weight"]
    assert leaf.mask.any(1).tolist() == [False] + [True] * 15


def test_ready_values_patterns_and_solvers():
    def left_half(scores, sparsity):
        columns = torch.arange(scores.shape[1])
        return (columns >= sparsity * scores.shape[1]).expand_as(scores)

    own = {
        "tiny": sf.formats.integer(2),
        "left": lambda: left_half,
        "mine": lambda: sf.solvers.nearest(),
    }
    text = "solver: mine\nchain: [prune: {sparsity: 0.5, pattern: left}, quantize: {format: tiny}]"
    recipe = sf.recipes.load(text, functions=own)
    tx = recipe.build(MODEL)
    leaf = sf.finalize(tx, *sf.oneshot(tx, sf.params(MODEL)))["fc1.weight"]
    assert leaf.mask.any(0).tolist() == [False] * 4 + [True] * 4
    assert (leaf.format, recipe.solver.name) == (own["tiny"], "nearest")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chain:\n- halve:\n    by_rwo: 1", "line 3: 'by_rwo'.*'by_row'"),
        ("chain:\n- halve:\n    by_row: 0.5", "line 3: by_row of halve has the wrong type"),
        ("chain:\n- gradual:\n    sparsity: yes", "line 3: sparsity of gradual has the wrong type"),
        ("chain:\n- gradual", "needs the setting 'sparsity'"),
        ("chain:\n- smallest", "line 2: 'smallest' is no link"),
        (
            "chain:\n- prune: {sparsity: 0.5, score: signs}",
            "used as a score, but it returns a Transform",
        ),
        ("chain:\n- signs", "cannot tell where signs belongs"),
        ("stages: [{length: 1}, {chain: [first_row]}]", "would act from the first step"),
    ],
)
def test_mistakes_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        load(text).build(MODEL)


@pytest.mark.parametrize(("unit", "before"), [("steps", 0), ("steps", 5), ("epochs", 5)])
def test_default_times_are_steps_from_the_start_of_the_stage(unit, before):
    def timed(where, start=1, end: int = 3, release=None):
        seen.append((start, end, release))
        return sf.prune(where, 0.5, start=start, end=end)

    seen, stages = [], [{"length": before}, {"unit": unit, "chain": ["timed"]}]
    recipe = sf.recipes.load({"stages": stages}, functions={"timed": timed})
    recipe.build(MODEL, 10)
    assert seen[-1] == (before + 1, before + 3, None)
    assert recipe.steps(10) == before + 3


@pytest.mark.parametrize(("given", "expected"), [(3, 3), (3.0, 3), (0.5, 0.5)])
def test_a_whole_number_stays_one_where_the_default_is(given, expected):
    def sized(size=4):
        seen.append(size)
        return sf.formats.integer(4)

    seen, link = [], {"quantize": {"format": {"sized": {"size": given}}}}
    sf.recipes.load({"chain": [link]}, functions={"sized": sized}).build(MODEL)
    assert (seen[-1], type(seen[-1])) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "wrapped"),
    [
        ("chain: [prune: {sparsity: 0.5, pattern: mine}]", "lambda: fn"),
        ("chain: [prune: {sparsity: 0.5, score: mine}]", r"Score\(fn\)"),
        ("{solver: mine, chain: []}", r"Solver\(name, fn\)"),
    ],
)
def test_a_function_that_is_itself_the_value_is_told_how_to_be_passed(text, wrapped):
    with pytest.raises(ValueError, match=wrapped):
        sf.recipes.load(text, functions={"mine": lambda scores, sparsity: scores > 0}).build(MODEL)


def test_names_come_only_from_the_call():
    load("chain: [halve]")
    with pytest.raises(ValueError, match=r"'halve' is no link.*functions="):
        sf.recipes.load("chain: [halve]")
    with pytest.raises(ValueError, match="'prune' is already a link"):
        sf.recipes.load("chain: []", functions={"prune": halve})
    other = sf.recipes.load("chain: []", functions={"halve": gradual})
    with pytest.raises(ValueError, match="different functions named 'halve'"):
        sf.recipes.join(load("chain: []"), other)


def test_the_schema_describes_them():
    validator = jsonschema.Draft202012Validator(sf.recipes.json_schema(OWN))
    assert validator.is_valid({"chain": [{"halve": {"by_row": True}}]})
    assert not validator.is_valid({"chain": [{"halve": {"by_row": 3}}]})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_trainer_runs_saves_and_resumes_them(tmp_path):
    from tests.bridges.test_callbacks import hf_trainer

    recipe = load("unit: epochs\nchain: [halve: {end: 1.5}]")
    trainer, whole, logs = hf_trainer(tmp_path / "whole", recipe)
    trainer.train()
    checkpoint = tmp_path / "whole" / "checkpoint-3"
    assert logs[2]["sparsity"] < logs[5]["sparsity"] == 0.5
    assert load(checkpoint) == recipe
    trainer, resumed, _ = hf_trainer(tmp_path / "resumed", recipe)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert_same(sf.dense(resumed.finalize()), sf.dense(whole.finalize()))
