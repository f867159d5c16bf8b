import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap

import sparsefn as sf
from tests.support import MODEL, WEIGHTS, assert_same, idle, train, zeros


def course(tx, steps, step=0):
    """The weight after each update."""
    params = {"w": torch.randn(20, 40)}
    state, history = tx.init(params, step=step), []
    for _ in range(steps):
        params, state = idle(tx, params, state)
        history.append(params["w"])
    return history


@given(st.integers(0, 4), st.integers(1, 9), st.integers(1, 12), st.floats(0, 1))
def test_the_cubic_ramp_is_exact_and_ends_on_time(start, length, every, target):
    end = start + length
    history = course(sf.prune("w", target, start=start, end=end, every=every), end + 2)
    for done, w in enumerate(history, 1):
        t = 1 if done >= end else max(0, (done - start) // every * every / length)
        assert zeros(w) == round(target * (1 - (1 - t) ** 3) * 800)


@pytest.mark.parametrize(("start", "counts"), [(0, [400] * 3), (1, [400] * 3), (3, [0, 0, 400])])
def test_without_an_end_it_all_happens_at_the_start(start, counts):
    assert list(map(zeros, course(sf.prune("w", 0.5, start=start), 3))) == counts


@pytest.mark.parametrize(("step", "count"), [(5, 200), (50, 400)])
def test_a_run_that_starts_late_catches_up_at_once(step, count):
    tx = sf.prune("w", 0.5, end=10, every=5, ramp=sf.ramps.linear())
    assert zeros(course(tx, 1, step)[0]) == count


@pytest.mark.parametrize(
    ("pattern", "units"),
    [(sf.patterns.block(4, 1), lambda w: w.T.reshape(-1, 4)), (sf.patterns.filters(), lambda w: w)],
)
def test_units_go_whole_at_every_step(pattern, units):
    tx = sf.prune("w", 0.5, end=5, every=1, ramp=sf.ramps.linear(), pattern=pattern)
    for done, w in enumerate(course(tx, 5), 1):
        assert_same((units(w) == 0).any(1), (units(w) == 0).all(1))
        assert zeros(w) == 80 * done


def test_n_of_m_ramps_into_a_valid_pattern():
    tx = sf.prune(
        "w", 0.5, end=5, every=1, ramp=sf.ramps.linear(), pattern=sf.patterns.n_of_m(2, 4)
    )
    for done, w in enumerate(course(tx, 5), 1):
        assert (w.view(-1, 4) == 0).sum(1).max() <= 2
        assert zeros(w) == 80 * done


def test_a_pruned_checkpoint_is_fine_tuned_with_its_zeros_held():
    start, _ = sf.oneshot(sf.prune(WEIGHTS, 0.5), sf.params(MODEL))
    params, _ = train(sf.chain(sf.adamw(1.0), sf.prune(WEIGHTS, 0.5)), 3, start)
    for name in WEIGHTS:
        assert_same(params[name] == 0, start[name] == 0)


@pytest.mark.parametrize("score", [sf.scores.magnitude(), sf.scores.Score(lambda w: -w.abs())])
def test_a_later_pruner_counts_earlier_zeros(score):
    rows = sf.prune("w", 0.25, pattern=sf.patterns.filters())
    tx = sf.chain(rows, sf.prune("w", 0.6, score=score))
    for w in (course(tx, 1)[0], sf.oneshot(tx, {"w": torch.randn(20, 40)})[0]["w"]):
        assert (zeros(w), int((w == 0).all(1).sum())) == (480, 5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_pruned_weight_stays_zero_whatever_the_gradient(bad):
    tx = sf.chain(sf.sgd(0.1, 0.9), sf.prune("w", 0.5))
    params, state = sf.oneshot(tx, {"w": torch.tensor([[1.0, 2.0]])})
    updates, _ = tx.update({"w": torch.tensor([[bad, 0.0]])}, state, params)
    assert_same(sf.apply_updates(params, updates), params)


def test_sparsities_sweep_under_vmap():
    def run(sparsity):
        return train(sf.chain(sf.sgd(0.1), sf.prune(WEIGHTS, sparsity, end=3)), 3)[0]["fc1.weight"]

    assert list(map(zeros, vmap(run)(torch.tensor([0.25, 0.5, 0.9])))) == [32, 64, 115]


def test_members_of_a_sweep_refresh_at_their_own_steps():
    tx, params = sf.prune("w", 0.5, start=3), {"w": torch.randn(4, 4)}
    swept = vmap(lambda step: idle(tx, params, tx.init(params, step=step))[0]["w"])
    assert list(map(zeros, swept(torch.tensor([0, 2])))) == [0, 8]


def test_sparsity_counts_zeros_in_plain_and_compressed_leaves():
    tx = sf.prune("fc1.*", 0.75)
    params, state = sf.oneshot(tx, sf.params(MODEL))
    assert sf.sparsity(params, "fc1.*") == 0.75
    assert sf.sparsity(sf.finalize(tx, params, state), WEIGHTS) == 0.5


@pytest.mark.parametrize(
    "options",
    [{"sparsity": 90}, {"sparsity": math.nan}, {"start": 5, "end": 2}, {"every": 0}, {"end": 2.5}],
)
def test_senseless_settings_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        sf.prune("*", **{"sparsity": 0.5, **options})
