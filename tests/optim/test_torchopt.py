import pytest
import torch
from torch.func import grad

import sparsefn as sf
from tests.contract import laws
from tests.support import MODEL, WEIGHTS, assert_near, batch, loss_fn, train

torchopt = pytest.importorskip("torchopt")
TX = sf.chain(sf.from_torchopt(torchopt.adamw(0.01)), sf.prune(WEIGHTS, 0.5, end=4))


def test_a_torchopt_optimizer_equals_torchs():
    reference = {name: torch.nn.Parameter(leaf) for name, leaf in sf.params(MODEL).items()}
    optimizer = torch.optim.RMSprop(reference.values(), 0.01, momentum=0.5)
    for index in range(4):
        for name, gradient in grad(loss_fn)(reference, *batch(index)).items():
            reference[name].grad = gradient.detach()
        optimizer.step()
    assert_near(train(sf.from_torchopt(torchopt.rmsprop(0.01, momentum=0.5)), 4)[0], reference)


@pytest.mark.parametrize("law", laws.LAWS, ids=lambda law: law.__name__)
def test_it_keeps_the_laws_or_says_that_it_cannot(law):
    if law in (laws.runs_under_vmap, laws.runs_under_grad):
        with pytest.raises(ValueError, match="cannot run under vmap"):
            law(TX)
    else:
        law(TX)


def test_make_step_runs_it_eagerly():
    step = sf.make_step(loss_fn, TX)
    assert_near(train(TX, 2, step=step), train(TX, 2))
    assert step.path == "eager"
