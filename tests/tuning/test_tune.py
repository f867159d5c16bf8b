import itertools
import re

import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.models.outputs import main_output
from sparsefn.oneshot import self_generation
from sparsefn.tuning import latency, search_space
from sparsefn.tuning.allocating import allocate
from tests import architectures
from tests.families import IDS, tiny
from tests.support import assert_same

integer = sf.formats.integer
QUICK = {"formats": [integer(2), integer(3), integer(4), integer(8), None], "sparsities": [0, 0.8]}


class Lopsided(nn.Module):
    """One branch matters a hundred times more than the other."""

    def __init__(self):
        super().__init__()
        self.embed, self.loud, self.quiet = (
            nn.Embedding(200, 64),
            nn.Linear(64, 64),
            nn.Linear(64, 64),
        )

    def forward(self, ids):
        return self.loud(x := self.embed(ids)) + self.quiet(x) / 100


@pytest.fixture
def task():
    model, ids, calls = Lopsided(), torch.randint(200, (400,)), []
    wanted = model(ids).detach()

    def evaluate(forward):
        calls.append(1)
        return 1 - float((forward(ids) - wanted).norm() / wanted.norm())

    return model, evaluate, list(torch.randint(200, (4, 300))), calls


def score(model, small, evaluate):
    return evaluate(sf.apply(lambda params, ids: sf.call(model, params, {}, ids)[0], small))


def test_the_allocation_is_the_best_of_all():
    harms, costs = torch.rand(2, 5, 4, dtype=torch.float64)
    total = lambda table, choice: float(table[range(5), list(choice)].sum())  # noqa: E731
    best = min(
        total(harms, c) for c in itertools.product(range(4), repeat=5) if total(costs, c) <= 2
    )
    assert total(harms, allocate(harms, costs, 2)) == pytest.approx(best, 2e-3)


def test_the_result_met_the_budget_and_its_recipe_reproduces_it(task):
    model, evaluate, batches, calls = task
    small, recipe, trials = sf.tune(
        model, evaluate, batches=batches, max_drop=0.2, trials=5, **QUICK
    )
    assert len(calls) == len(trials) + 1 <= 6
    assert score(model, small, evaluate) == trials[trials.summary["chosen"]]["score"] >= 0.8
    sizes = sf.analysis.layers(model, small).column("bits")
    assert sizes["quiet.weight"] < sizes["loud.weight"]
    assert sizes["embed.weight"] < 9
    tx = sf.recipes.load(recipe.to_yaml()).build(model)
    again = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=recipe.solver)
    assert_same(sf.dense(sf.finalize(tx, *again)), sf.dense(small))


def test_other_budgets_hold_and_beat_the_uniform_choice(task, tmp_path):
    model, evaluate, batches, _ = task
    sf.save(
        tmp_path / "file",
        sf.tune(model, evaluate, batches=batches, max_bytes=16_000, **QUICK).small,
    )
    assert 12_000 < (tmp_path / "file").stat().st_size <= 16_000
    where = sf.weights(model)
    uniform = {
        "max_bits": (4.5, sf.quantize(where, integer(4))),
        "min_sparsity": (0.5, sf.prune(where, 0.5)),
    }
    for budget, (limit, tx) in uniform.items():
        plain = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
        small = sf.tune(model, evaluate, batches=batches, where=where, **{budget: limit}).small
        assert score(model, small, evaluate) > score(model, plain, evaluate)
    assert sf.sparsity(small, where) >= 0.5


def test_latency_is_measured(task, monkeypatch):
    def bytes_read(run, repeats):  # in place of a clock
        return float(
            sum(leaf.nbytes for leaf in run.func.state_dict().values() if leaf.shape[:1] != (200,))
        )

    monkeypatch.setattr(latency, "_timed", bytes_read)
    model, evaluate, batches, _ = task
    small, _, trials = sf.tune(model, evaluate, batches=batches, max_seconds=24_000)
    assert trials[trials.summary["chosen"]]["seconds"] <= 24_000
    assert [isinstance(small[f"{name}.weight"], sf.Compressed) for name in ("loud", "quiet")] == [
        False,
        True,
    ]


def test_it_says_so_when_nothing_meets_the_budget(task):
    model, evaluate, batches, _ = task
    with pytest.raises(ValueError, match="no trial met the budget"):
        sf.tune(model, evaluate, batches=batches, max_bytes=16_000, max_drop=1e-6, **QUICK)
    with pytest.raises(ValueError, match="pass max_drop"):
        sf.tune(model, evaluate, batches=batches)


def test_an_interrupted_search_resumes(task, tmp_path):
    model, evaluate, batches, calls = task
    options = {"batches": batches, "max_drop": 0.2, "trials": 4, **QUICK}
    whole = sf.tune(model, evaluate, **options)
    calls.clear()

    def interrupted(forward):
        if len(calls) == 3:
            raise KeyboardInterrupt
        return evaluate(forward)

    with pytest.raises(KeyboardInterrupt):
        sf.tune(model, interrupted, **options, checkpoint=tmp_path / "search")
    resumed = sf.tune(model, evaluate, **options, checkpoint=tmp_path / "search")
    assert (resumed.trials, len(calls)) == (whole.trials, len(whole.trials) + 2)  # and one check
    assert_same(sf.dense(resumed.small), sf.dense(whole.small))
    with pytest.raises(ValueError, match="another model, data or budget"):
        sf.tune(Lopsided(), evaluate, **options, checkpoint=tmp_path / "search")
    assert len(sf.tune(model, evaluate, **options | {"max_drop": 0.9}, time_limit=0).trials) == 1


def test_the_report_stands_alone_and_names_stay_text(task, tmp_path):
    model, evaluate, batches, _ = task
    result = sf.tune(model, evaluate, batches=batches, min_sparsity=0.5)
    sf.report(model, result, batches=batches, title="<script>").save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert {source[:10] for source in re.findall(r'src="([^"]*)', page)} == {"data:image"}
    assert all(
        f"<h2>{heading}" in page
        for heading in ("Search", "Size", "FLOPs", "Error", "Sensitivity", "Masks")
    )
    odd = nn.ModuleDict({"<i>$x^$": nn.Linear(4, 4)})
    assert "<i>" not in sf.report(odd, sf.params(odd)).html


def test_it_steps_back_from_a_cliff(task):
    """A score that is level until it falls says nothing of how near the edge a trial is."""
    model, evaluate, batches, _ = task

    def errors(aim):
        small, _, trials = sf.tune(
            model, lambda f: float(evaluate(f) > 0.8), batches=batches, max_drop=0.5, aim=aim
        )
        assert not all(trials.column("met").values())
        return 1 - score(model, small, evaluate)

    assert errors(0.25) < 0.7 * errors(1.0) < 0.7 * 0.2


@pytest.mark.parametrize("name", ["llama", "vit", "t5"])
def test_a_size_that_is_known_to_fit_is_well_spent(name):
    model, make_batch, _ = architectures.tiny(name)
    batch = make_batch()
    wanted = main_output(model.eval()(**batch)).detach()

    def evaluate(forward):
        return -float((main_output(forward(**batch)) - wanted).norm() / wanted.norm())

    known = sf.tune(model, evaluate, batches=[batch], max_bits=6, **QUICK).trials["1"]
    trials = sf.tune(model, evaluate, batches=[batch], max_bytes=known["bytes"], **QUICK).trials
    assert trials[trials.summary["chosen"]]["score"] > 2 * known["score"]


def test_a_tied_head_is_timed():
    model, make_batch, _ = architectures.tiny("gpt2")
    batch = make_batch()
    with torch.inference_mode():
        result = sf.tune(model, lambda f: f(**batch).logits.sum(), batches=[batch], max_seconds=9)
    assert 0 < result.trials["1"]["seconds"] < 9


def test_a_score_that_means_nothing_is_refused(task, tmp_path):
    model, evaluate, batches, _ = task
    with pytest.raises(ValueError, match="never called"):
        sf.tune(model, lambda forward: 1.0, batches=batches, max_drop=0.1)
    scores = iter([1.0, float("nan")])
    with pytest.raises(ValueError, match="no trial met"):
        sf.tune(model, lambda f: evaluate(f) * next(scores), batches=batches, max_bits=4, **QUICK)
    options = {"batches": batches, "max_drop": 0.2, "trials": 2, "checkpoint": tmp_path / "search"}
    sf.tune(model, evaluate, **options, **QUICK)
    with pytest.raises(ValueError, match="another evaluate"):
        sf.tune(model, lambda f: evaluate(f) ** 100, **options, **QUICK)


@pytest.mark.parametrize("solver", ["refit", "gptq"])
def test_embeddings_alone_need_no_solver(task, solver):
    model, evaluate, batches, _ = task
    options = {"where": "embed.weight", "max_bits": 5, "solver": solver}
    small, recipe, _ = sf.tune(model, evaluate, batches=batches, **options, **QUICK)
    tx = recipe.build(model)
    again = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=recipe.solver)
    assert recipe.solver.name == "nearest"
    assert isinstance(small["embed.weight"], sf.Compressed)
    assert_same(sf.dense(sf.finalize(tx, *again)), sf.dense(small))


def test_a_choice_may_leave_every_layer_in_float(task):
    model, evaluate, batches, _ = task
    small = sf.tune(
        model, evaluate, batches=batches, max_bits=32, formats=[None], sparsities=[0]
    ).small
    assert_same(sf.dense(small), sf.params(model))


@pytest.mark.parametrize("content", ["text", {"w": torch.ones(2)}, [torch.ones(2)]], ids=type)
def test_a_checkpoint_replaces_no_other_file(task, tmp_path, content):
    model, evaluate, batches, calls = task
    path = tmp_path / "mine"
    path.write_text(content) if isinstance(content, str) else sf.save(path, content)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="mine exists and is not a search"):
        sf.tune(model, evaluate, batches=batches, max_bits=5, checkpoint=path)
    assert (path.read_bytes(), calls) == (before, [])


def test_a_checkpoint_is_checked_before_any_work_and_may_be_empty(task, tmp_path):
    model, evaluate, batches, calls = task
    options = {"batches": batches, "max_bits": 5, **QUICK}
    (tmp_path / "empty").touch()
    with pytest.raises(OSError, match="could not write"):
        sf.tune(model, evaluate, **options, checkpoint=tmp_path / "empty" / "search")
    assert not calls
    sf.tune(model, evaluate, **options, checkpoint=tmp_path / "empty")
    assert len(sf.load(tmp_path / "empty")["trials"]) == 1


def test_a_checkpoint_keeps_no_score_of_a_broken_evaluate(task, tmp_path):
    model, evaluate, batches, _ = task
    options = {"batches": batches, "max_drop": 0.2, "trials": 2, "checkpoint": tmp_path / "search"}
    with pytest.raises(ValueError, match="no finite score"):
        sf.tune(model, lambda f: evaluate(f) * float("nan"), **options, **QUICK)
    with pytest.raises(ValueError, match="no trial met"):
        sf.tune(model, lambda f: evaluate(f) * 1e6, **options, **QUICK)
    assert sf.tune(model, evaluate, **options, **QUICK).trials.summary["float_score"] == 1


def test_a_search_that_the_first_release_stored_resumes(tmp_path):
    model, x = nn.Linear(16, 8, bias=False), (torch.arange(512.0) % 11 - 5).view(32, 16)
    model.weight.data = (torch.arange(128.0) % 7 - 3).view(8, 16)
    errors = torch.ones(1, 33, dtype=torch.float64).index_fill(1, torch.tensor(1), 0)
    sf.save(tmp_path / "search", {"fingerprint": 240139453, "baseline": 0.0, "harms": errors})

    def evaluate(forward):
        return -float((forward(x) - model(x)).norm())

    result = sf.tune(model, evaluate, batches=[x], max_bits=6, checkpoint=tmp_path / "search")
    assert result.small["weight"].format == integer(3)  # the option with the least stored error


def test_a_loss_in_place_of_a_score_is_refused(task):
    model, evaluate, batches, _ = task
    with pytest.raises(ValueError, match="Higher must be better"):
        sf.tune(model, lambda f: 1.1 - evaluate(f), batches=batches, max_drop=0.01, trials=3)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_layers_that_a_server_fuses_get_one_format(name):
    model, make_batch, _ = architectures.tiny(name)
    batch, options = make_batch(), {"max_bits": 6, "solver": "nearest", **QUICK}
    small = sf.tune(model, lambda f: f(**batch).logits.mean(), batches=[batch], **options).small
    formats = {name: getattr(small[name], "format", None) for name in sf.weights(model)}
    assert len(set(formats.values())) > 1
    for fused in (r"0\.self_attn\.[qkv]_", r"1\.self_attn\.[qkv]_", r"0\.mlp\.(gate|up)_|experts"):
        assert len({format for name, format in formats.items() if re.search(fused, name)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("batches", [None, [IDS]], ids=["alone", "blended"])
def test_a_language_model_is_weighed_on_its_own_text_which_it_writes_once(batches, monkeypatch):
    model, writings, weighed = tiny("llama", torch.float32, num_hidden_layers=1), [], []
    write, predict = self_generation.own_text, search_space.predicted_errors
    monkeypatch.setattr(self_generation, "own_text", lambda *a: writings.append(1) or write(*a))
    monkeypatch.setattr(
        search_space, "predicted_errors", lambda *a: weighed.append(a[0]) or predict(*a)
    )

    def evaluate(forward):
        return -float((forward(IDS).logits - model(IDS).logits).norm())

    options = {"batches": batches, "max_drop": 5, "trials": 2, "aim": 1, **QUICK}
    small, recipe, trials = sf.tune(model, evaluate, **options)
    assert (len(trials), len(writings)) == (2, 1)
    assert (len(weighed[0].given), bool(weighed[0].own)) == (len(batches or ()), True)
    tx = recipe.build(model)
    again = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=recipe.solver)
    assert_same(sf.dense(sf.finalize(tx, *again)), sf.dense(small))


def test_any_other_model_needs_batches(task):
    with pytest.raises(ValueError, match="pass batches="):
        sf.tune(*task[:2], max_bits=4)
