"""Tensors are freed when their last user drops them, with no wait for the garbage collector."""

import gc

import pytest
import torch

import sparsefn as sf
from tests.bridges.test_attach import CHAINS as ATTACHED
from tests.bridges.test_attach import attached, loss_of
from tests.contract.catalogue import CHAINS, STEPS
from tests.support import MODEL, idle, loss_fn, train


def tensors_left_in_cycles(job):
    job()  # first calls import modules and fill caches
    gc.freeze()  # so that only what the job makes is searched
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        job()
        gc.collect()
        return sum(isinstance(found, torch.Tensor) for found in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()


@pytest.mark.parametrize("tx", CHAINS.values(), ids=CHAINS)
def test_a_run_leaves_none(tx):
    def run():
        train(tx, STEPS)
        sf.finalize(tx, *train(tx, STEPS, step=sf.make_step(loss_fn, tx, compile=False)))

    assert not tensors_left_in_cycles(run)


@pytest.mark.parametrize("name", ATTACHED)
def test_an_attached_run_leaves_none(name):
    model, optimizer, handle = attached(name)

    def run():
        for _ in range(2):
            optimizer.zero_grad()
            handle.loss(loss_of(model)).backward()
            optimizer.step()

    assert not tensors_left_in_cycles(run)


def test_nested_trees_and_files_leave_none(tmp_path):
    tx, path = sf.chain(sf.adamw(0.1), sf.prune("*weight", 0.5)), tmp_path / "run.safetensors"

    def run():
        params = [sf.params(MODEL)]
        sf.save(path, idle(tx, params, tx.init(params)))
        sf.load(path)

    assert not tensors_left_in_cycles(run)
