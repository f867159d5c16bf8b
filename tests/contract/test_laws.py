import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from torch._dynamo.testing import CompileCounterWithBackend

import sparsefn as sf
from tests.contract.catalogue import CHAINS, EXEMPT, HOOKING, STEPS, chains
from tests.contract.laws import LAWS, ships_what_it_trained
from tests.support import MODEL, assert_near, assert_same, batch, hand_written, loss_fn, mlp, train

each_chain = pytest.mark.parametrize("tx", CHAINS.values(), ids=CHAINS)
each_law = pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)


def test_the_catalogue_has_every_public_transform():
    functions = [fn for name in sf.__all__ if inspect.isfunction(fn := getattr(sf, name))]
    public = {fn.__name__ for fn in functions if fn.__annotations__.get("return") == "Transform"}
    source = Path(__file__).with_name("catalogue.py").read_text()
    assert "prune" in public
    assert not [name for name in public if f"sf.{name}(" not in source and name not in EXEMPT]


@each_law
@each_chain
def test_each_transform(law, tx):
    law(tx)


@each_law
@pytest.mark.parametrize("name", HOOKING)
def test_links_that_hook_the_module(law, name):
    if (name, law) == ("skip_layers", ships_what_it_trained):
        pytest.skip("it ships a smaller model: see test_skipped_layers_train_and_ship")
    law(HOOKING[name])


@pytest.mark.parametrize("name", HOOKING)
def test_links_that_hook_the_module_refuse_to_be_one_graph(name):
    torch.compiler.reset()
    step = torch.compile(hand_written(HOOKING[name]), fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="hooks the module"):
        train(HOOKING[name], 1, step=step)


@each_law
@settings(max_examples=12)
@given(tx=chains())
def test_generated_chains(law, tx):
    law(tx)


@pytest.mark.slow
@each_chain
def test_a_whole_run_is_one_graph(tx):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(hand_written(tx), fullgraph=True, backend=counter)
    assert_near(train(tx, STEPS, step=step), train(tx, STEPS))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_every_chain_resumes_in_a_new_process(tmp_path):
    path = tmp_path / "runs.safetensors"
    sf.save(path, {name: train(tx, 2) for name, tx in CHAINS.items()})
    script = f"""
import sparsefn as sf
from tests.contract.catalogue import CHAINS
from tests.support import train
runs = sf.load({str(path)!r})
sf.save({str(path)!r}, {{n: train(tx, 4, *runs[n], first=2) for n, tx in CHAINS.items()}})
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    assert_same(sf.load(path), {name: train(tx, 6) for name, tx in CHAINS.items()})


@pytest.mark.parametrize("name", [name for name in CHAINS if "adamw" in CHAINS[name].links])
def test_a_state_from_another_model_is_refused_by_name(name):
    tx, other = CHAINS[name], mlp()
    other.fc2 = torch.nn.Linear(16, 8)
    params, state = sf.params(MODEL), tx.init(sf.params(other), model=other, example=batch()[0])
    for use in (
        lambda: tx.update(params, state, params, seen={}),
        lambda: tx.view(params, state),
        lambda: sf.finalize(tx, params, state, partial=True),
        lambda: sf.make_step(loss_fn, tx)(params, state, *batch()),
    ):
        with pytest.raises(ValueError, match=r"another model.*fc2\.(weight|bias).*tx\.init"):
            use()


@pytest.mark.parametrize(
    ("mine", "other"),
    [
        (sf.sgd(0.1), sf.adamw(0.1)),
        (sf.sgd(0.1, 0.9), sf.sgd(0.1)),
        (sf.prune("*", 0.5), sf.prune("fc1.*", 0.5)),
        (sf.quantize("*", sf.formats.integer(4)), sf.quantize("*", sf.formats.integer(8))),
        (CHAINS["quantize activations"], CHAINS["quantize"]),
    ],
)
def test_a_state_from_another_chain_is_refused(mine, other):
    params = sf.params(MODEL)
    with pytest.raises(ValueError, match="another model or chain"):
        mine.update(params, other.init(params), params, seen={})
