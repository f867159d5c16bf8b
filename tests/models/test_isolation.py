import copy
import functools
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.utils.prune
from torch import nn

import sparsefn as sf
from sparsefn.models import isolation
from tests.support import assert_same


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


def scaled(model, factor):
    """Other parameters, and a module that owns them."""
    twin, params = copy.deepcopy(model), {n: factor * x for n, x in sf.params(model).items()}
    twin.load_state_dict(params, strict=False)
    return params, twin


def contents(model):
    tensors = [id(x) for x in (*model.parameters(), *model.buffers())]
    return tensors, [(m.training, type(m._parameters), type(m._buffers)) for m in model.modules()]


@pytest.mark.parametrize("build", [lambda: network().eval(), lambda: nn.GRU(4, 4)])
def test_threads_that_share_a_model_each_get_their_own_result(build):
    model, x = build(), torch.randn(8, 4)
    before, versions = contents(model), [scaled(model, factor) for factor in (2, 3, 4)]

    def is_always_right(version):
        params, wanted = version[0], version[1](x)[0]
        return all(sf.call(model, params, {}, x)[0][0].allclose(wanted) for _ in range(50))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(is_always_right, versions))
    finally:
        sys.setswitchinterval(interval)
    assert contents(model) == before


def test_a_thread_that_uses_the_module_itself_meanwhile_sees_its_own_weights():
    model, x = network().eval(), torch.randn(8, 4)
    (params, twin), wanted, own, found = scaled(model, 2), model(x), sf.params(model), []

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                found.extend(pool.submit(lambda: (model(x), sf.params(model))).result())

    model[1].register_forward_hook(meanwhile)
    assert_same(sf.call(model, params, {}, x)[0], twin(x))
    assert_same(found, [wanted, own])


@pytest.mark.parametrize("runs", ["call", "eval mode"])
def test_an_interrupt_at_any_line_leaves_the_module_as_it_was(runs):
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(8, 4)
    before, params, buffers = contents(model), sf.params(model), sf.buffers(model)
    run = {
        "call": lambda: sf.call(model, params, buffers, x),
        "eval mode": lambda: isolation.run_in_eval_mode(model, lambda: model(x)),
    }[runs]

    def interrupt(lines, at, frame, event, arg):
        if frame.f_code.co_filename != isolation.__file__:
            return None
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return functools.partial(interrupt, lines, at)

    for at in itertools.count():
        earlier = sys.gettrace()
        with torch.enable_grad():
            sys.settrace(functools.partial(interrupt, itertools.count(), at))
            try:
                run()
                break
            except KeyboardInterrupt:
                assert contents(model) == before
                assert not isolation._queue
            finally:
                sys.settrace(earlier)
    assert at > 30


def test_hooks_and_forwards_set_on_instances_run_on_the_given_weights():
    model, x, seen = network().eval(), torch.randn(8, 4), []
    params, twin = scaled(model, 2)
    original = model[3].forward
    model[3].forward = lambda values: -original(values)
    model[0].register_forward_hook(lambda module, *_: seen.extend([module, module.weight]))
    assert_same(sf.call(model, params, {}, x)[0], -twin(x))
    assert seen[0] is model[0]
    assert seen[1] is params["0.weight"]


def test_a_weight_that_a_hook_computes_is_the_modules_own_afterwards():
    model = torch.nn.utils.prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    weight = model.weight
    sf.call(model, {"weight_orig": torch.ones(4, 4)}, {}, torch.ones(4))
    assert model.weight is weight


def test_a_call_inside_a_call_has_its_own_weights():
    model, x, inner = nn.Linear(1, 1, bias=False), torch.ones(1), []

    def nested(*_):
        handle.remove()
        inner.append(sf.call(model, {"weight": torch.full((1, 1), 3.0)}, {}, x)[0])

    handle = model.register_forward_pre_hook(nested)
    assert (sf.call(model, {"weight": torch.full((1, 1), 2.0)}, {}, x)[0], *inner) == (2, 3)


def test_call_gives_per_sample_gradients():
    model, x = nn.Linear(4, 1), torch.randn(3, 4)
    loss = torch.func.grad(lambda params, row: sf.call(model, params, {}, row)[0].sum())
    assert_same(torch.vmap(loss, (None, 0))(sf.params(model), x)["weight"], x[:, None])


@pytest.mark.slow
def test_call_traces_as_one_graph_and_runs_compiled_modules():
    model, x = network().eval(), torch.randn(8, 4)
    whole = torch.compile(lambda p: sf.call(model, p, {}, x)[0], fullgraph=True, backend="eager")
    inside = copy.deepcopy(model)
    inside.forward = torch.compile(inside.forward, fullgraph=True, backend="eager")
    for params, twin in (scaled(model, 2), scaled(model, 3)):
        assert_same(whole(params), twin(x))
        assert_same(inside(x), model(x))
        assert_same(sf.call(inside, params, {}, x)[0], twin(x))


@pytest.mark.slow
def test_a_graph_break_inside_a_compiled_call_hides_the_weights_from_other_threads():
    model, x, found = network().eval(), torch.randn(8, 4), []
    (params, twin), own = scaled(model, 2), sf.params(model)

    @torch.compiler.disable
    def meanwhile(*_):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(sf.params, model).result())

    model[1].register_forward_hook(meanwhile)
    run = torch.compile(lambda params: sf.call(model, params, {}, x)[0], backend="eager")
    assert_same(run(params), twin(x))
    assert_same(found, [own])


def test_a_call_in_training_mode_waits_for_another_threads_eval_mode():
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    with ThreadPoolExecutor(1) as pool:

        def submit():
            pending = pool.submit(sf.call, model, {}, sf.buffers(model), x)
            with pytest.raises(TimeoutError):
                pending.result(0.05)
            return pending

        pending = isolation.run_in_eval_mode(model, submit)
        assert pending.result()[1]["num_batches_tracked"] == 1
