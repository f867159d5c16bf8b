"""What each rank runs: torchrun ... -m tests.distributed.on_ranks FOLDER CHECK ..."""

import contextlib
import copy
import json
import os
import sys
import traceback
import unittest.mock
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import sparsefn as sf
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import map_tensors
from sparsefn.oneshot import decoding
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.self_generation import blended
from tests.support import (
    INT4,
    INT8,
    MODEL,
    WEIGHTS,
    assert_near,
    assert_same,
    batch,
    loss_fn,
    mlp,
    train,
)

F, P, S, B = sf.formats, sf.patterns, sf.scores, sf.budgets
UINT8 = F.integer(8, symmetric=False)
SHAPES = {"a": (12, 16), "b": (4, 8), "c": (20, 24), "d": (4, 8, 3)}
TIMED = {"start": 1, "end": 3, "every": 1}
LINKS = {
    "uniform": sf.prune("*", 0.6, **TIMED),
    "global": sf.prune("*", 0.7, budget=B.global_threshold(0.75), **TIMED),
    "all": sf.prune("*", 1.0),
    "erk": sf.prune("*", 0.5, budget=B.erk(), score=S.random(), **TIMED),
    "movement": sf.prune("*", 0.5, budget=B.global_threshold(), score=S.movement(), **TIMED),
    "2:4": sf.prune("*", 0.5, pattern=P.n_of_m(2, 4), **TIMED),
    "blocks": sf.prune("*", 0.5, pattern=P.block(2, 4), budget=B.global_threshold(), **TIMED),
    "filters": sf.prune("*", 0.45, pattern=P.filters(rank="max"), budget=B.global_threshold()),
    "channels": sf.prune(
        "*", 0.5, pattern=P.channels(rank="mean", multiple=2), score=S.gradient_sensitivity()
    ),
    "together": sf.prune(["b", "d"], 0.5, pattern=P.filters(), together=[["b", "d"]]),
    "rigl": sf.rigl("*", 0.5, end=3, every=1),
    "hidden": sf.chain(sf.keep_zeros("*"), sf.straight_through("*", 0.5, end=3), sf.average(0.5)),
    "edits": sf.chain(
        sf.freeze("a", 1, 2), sf.assign("b", 1.0, 2), sf.keep_mask({"c": torch.arange(24) % 2})
    ),
    "int8": sf.quantize("*", INT8, start=1, freeze=2),
    "groups": sf.quantize(
        "*", F.integer(4, group=4, symmetric=False), scales=sf.scales.moving_average()
    ),
    "short groups": sf.quantize("*", F.integer(4, block=(3, 5))),
    "tensor": sf.quantize("*", F.fp8(block="tensor")),
    "searched": sf.quantize("*", INT4, scales=sf.scales.least_squares(), freeze=2),
    "nvfp4": sf.quantize("*", F.nvfp4()),
}


def tied(seed):
    """Few distinct values, so that nearly every choice is among ties, and sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randint(-3, 4, shape, generator=generator) / 2 for name, shape in SHAPES.items()
    }


def layouts():
    world = dist.get_world_size()
    line = init_device_mesh("cpu", (world,))
    found = [(line, [Shard(0)]), (line, [Shard(1)])]
    if world == 4:
        square = init_device_mesh("cpu", (2, 2))
        found = [(square, [Shard(0), Shard(1)]), (square, [Replicate(), Shard(0)])]
    return found


def stepped(tx, place, steps=4, run=None):
    params = map_tensors(place, tied(0))
    params, state, first = run or (params, tx.init(params), 0)
    for index in range(first, steps):
        updates, state = tx.update(map_tensors(place, tied(index + 1)), state, params, seen={})
        params = sf.apply_updates(params, updates)
    return params, state


def placer(mesh, placements):
    return lambda leaf: distribute_tensor(leaf, mesh, placements, src_data_rank=None)


def sharded(_):
    for mesh, placements in layouts():
        for name, link in LINKS.items():
            tx = sf.chain(sf.skip_nonfinite(), sf.sgd(0.5, momentum=0.5), link)
            with noting(f"{name} {placements}"):
                (params, state), alone = (
                    stepped(tx, placer(mesh, placements)),
                    stepped(tx, torch.clone),
                )
                assert_same(map_tensors(gather_full, (params, state)), alone)
                assert_same(map_tensors(gather_full, tx.view(params, state)), tx.view(*alone))
                assert_same(sf.dense(sf.finalize(tx, params, state)), tx.view(*alone))
                assert sf.metrics(tx, state) == sf.metrics(tx, alone[1])
                for own in state.values():
                    assert all(
                        list(mask.placements) == placements for mask in own.get("mask", {}).values()
                    )


def empty_shards(_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    params = {"row": torch.arange(8.0)[None], "pair": torch.ones(2, 4), "plain": torch.ones(2, 4)}
    parts = {**map_tensors(placer(mesh, [Shard(0)]), params), "plain": params["plain"]}
    for pattern in (P.unstructured(), P.n_of_m(2, 4), P.block(1, 2)):
        tx = sf.chain(
            sf.prune("*", 0.5, budget=B.global_threshold(), pattern=pattern), sf.quantize("*", INT4)
        )
        assert_same(map_tensors(gather_full, sf.oneshot(tx, parts)), sf.oneshot(tx, params))


def gguf_types(_):
    params = {"wide": torch.randn(7, 1024), "one block": torch.randn(2, 256)}
    for mesh, placements in layouts():
        parts = map_tensors(placer(mesh, placements), params)
        for name in ("Q4_K", "IQ4_NL"):
            tx = sf.quantize("*", F.gguf(name))
            found, alone = sf.oneshot(tx, parts), sf.oneshot(tx, params)
            assert_same(map_tensors(gather_full, found), alone)
            assert_same(map_tensors(gather_full, tx.view(*found)), tx.view(*alone))


def clipping(_):
    tx = sf.chain(
        sf.clip_by_global_norm(1.0),
        sf.clip_by_unit_norm(0.1),
        sf.normalize_gradients(),
        sf.adamw(0.1),
    )
    for layout in layouts():
        assert_near(
            map_tensors(gather_full, stepped(tx, placer(*layout))), stepped(tx, torch.clone)
        )


def no_gathering(_):
    from benchmarks.traffic import Traffic

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    params = {str(at): placer(mesh, [Shard(at % 2)])(torch.randn(300, 300)) for at in range(4)}
    with Traffic() as traffic:
        pruned, _ = sf.oneshot(sf.prune("*", 0.9, budget=B.global_threshold()), params)
    assert sf.sparsity(pruned) == 0.9
    assert 0 < len(traffic.sizes) <= 8
    assert max(traffic.sizes) <= 2**14


COMPRESSING = sf.chain(
    sf.prune(WEIGHTS, 0.5, score=S.movement(), budget=B.global_threshold(), **TIMED),
    sf.quantize(WEIGHTS, INT8, activations=UINT8),
)


def own_rows(index):
    return [part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch(index)]


def assert_alike_on_all_ranks(tree):
    def check(leaf):
        first = leaf.double()
        dist.broadcast(first := first.clone(), 0)
        assert_same(leaf.double(), first)

    map_tensors(check, tree)


def data_parallel(_):
    for links in (COMPRESSING, sf.lora(WEIGHTS, 2)):
        tx = sf.chain(sf.clip_by_global_norm(1.0), sf.sgd(0.1), links)

        def by_hand(params, state, *rows, tx=tx):
            grads, (loss, seen) = torch.func.grad(tx.wrap(loss_fn, state), has_aux=True)(
                params, *rows
            )
            grads, seen = sf.distributed.all_reduce(tx, grads, seen)
            updates, state = tx.update(grads, state, params, seen=seen)
            return sf.apply_updates(params, updates), state, loss

        for step in (by_hand, sf.make_step(loss_fn, tx, compile=False, group=dist.group.WORLD)):
            run = sf.params(MODEL), tx.init(sf.params(MODEL))
            for index in range(4):
                run = step(*run, *own_rows(index))[:2]
            assert_alike_on_all_ranks(run)
            assert_near(run, train(tx, 4))


def attached(_):
    world = dist.get_world_size()
    line = init_device_mesh("cpu", (world,))
    plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}

    def fsdp(model, mesh=line):
        fully_shard(model.fc1, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wrappers = {"ddp": (nn.parallel.DistributedDataParallel, own_rows), "fsdp": (fsdp, own_rows)}
    if world != 3:
        wrappers["tensor"] = (lambda model: parallelize_module(model, line, plan), batch)
    if world == 4:
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        wrappers["both"] = (
            lambda model: fsdp(parallelize_module(model, square["tensor"], plan), square["data"]),
            lambda index: [part.chunk(2)[square.get_coordinate()[0]] for part in batch(index)],
        )
    for name, (wrap, rows) in wrappers.items():
        learns = [sf.quantize(WEIGHTS, INT4, scales=sf.scales.learned())] * (name == "ddp")
        for links in (COMPRESSING, *learns):
            with noting(name):
                model, tx = wrap(mlp()), sf.chain(sf.sgd(0.1), links)
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                handle = sf.attach(links, model, optimizer)
                for index in range(4):
                    x, y = rows(index)
                    optimizer.zero_grad()
                    (model(x) - y).square().mean().backward()
                    optimizer.step()
                    with torch.no_grad():
                        out = model(batch()[0])
                params, state = train(tx, 4)
                assert_alike_on_all_ranks(map_tensors(gather_full, handle.state))
                assert_near(sf.dense(handle.finalize()), tx.view(params, state))
                assert_near(
                    out, tx.apply(lambda p: functional_call(MODEL, p, (batch()[0],)), state)(params)
                )


class Nested(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.net, self.checkpoints = mlp(), checkpoints

    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False) if self.checkpoints else self.net(x)


def fsdp_in_practice(folder):
    """From one shot on the whole model, through checkpointing or a call of a part, with saves between."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = sf.weights(Nested(False))
    tx = sf.chain(sf.prune(weights, 0.5), sf.quantize(weights, INT4, activations=F.integer(3)))

    def run(sharded, checkpoints):
        model = Nested(checkpoints)
        params, state = sf.oneshot(tx, sf.params(model), model=model, batches=[batch()[0]])
        if sharded:
            fully_shard(model if checkpoints else model.net, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        handle = sf.attach(tx, model, optimizer, state=state)
        (model if checkpoints else model.net)(batch()[0])
        sf.load_into(model, params)
        for index in range(3):
            x, y = own_rows(index) if sharded else batch(index)
            ((model if checkpoints else model.net)(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            get_state_dict(model, optimizer)
        assert handle.metrics()["step"] == state["prune"]["step"] + 3
        return map_tensors(gather_full, model.state_dict())

    for checkpoints in (False, True):
        assert_near(run(True, checkpoints), run(False, checkpoints))
    leaf = placer(mesh, [Shard(0)])(torch.arange(8.0).view(4, 2))
    tree = {"a": leaf, "tied": leaf, "strided": torch.arange(6.0).view(2, 3).T}
    sf.distributed.save(folder / "tied", tree)
    found = sf.distributed.load(folder / "tied", like=map_tensors(torch.zeros_like, tree))
    assert_same(map_tensors(gather_full, found), map_tensors(gather_full, tree))
    with pytest.raises(ValueError, match=r"distributed\.save"):
        sf.save(folder / "leaf", tree)


def own_text(_):
    from tests.families import tiny  # which imports transformers, slowly

    alone = Calibration.of(tiny("llama", num_hidden_layers=1), None, {})
    for most in (8, 256):  # with the larger, one rank has nothing to write
        with unittest.mock.patch.object(decoding, "_MOST_ROWS", most):
            shared, wanted = (
                blended(data, 0.5, 0).blend.own
                for data in (alone.shared_by(dist.group.WORLD), alone)
            )
        assert_same(shared, wanted)


def errors_on_all_ranks(_):
    weight, group = torch.ones(4, 4), dist.group.WORLD
    weight[-1, 0] = torch.nan
    params = {"w": placer(*layouts()[0])(weight)}
    with pytest.raises(ValueError, match="NaN"):
        sf.oneshot(sf.prune("w", 0.5, pattern=P.n_of_m(2, 4)), params)
    tx, x = sf.prune(WEIGHTS, 0.5), batch()[0]
    for batches, problem in (
        ([x, x + dist.get_rank()], "different"),
        ([x[:2], x * torch.nan], "mostly"),
    ):
        with pytest.raises(ValueError, match=problem):
            sf.oneshot(tx, sf.params(MODEL), model=MODEL, batches=batches, group=group)


def tensor_parallel_step(_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = parallelize_module(mlp(), mesh, {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})
    tx = sf.chain(sf.clip_by_global_norm(1.0), sf.adamw(0.01), COMPRESSING)
    step = sf.make_step(
        lambda p, x, y: (functional_call(model, p, (x,)) - y).square().mean(), tx, donate=True
    )
    run = sf.params(model), tx.init(sf.params(model))
    for index in range(4):
        run = step(*run, *batch(index))[:2]
    assert isinstance(run[1]["adamw"]["mean"]["fc1.weight"], DTensor)
    assert_near(map_tensors(gather_full, run), train(tx, 4), 1e-4)


def calibration(_):
    tx = sf.chain(sf.prune(WEIGHTS, 0.5), sf.quantize(WEIGHTS, INT8, activations=UINT8))
    batches, calls = [batch(index, 40)[0] for index in range(7)], []
    model = copy.deepcopy(MODEL)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    alone = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    calls_alone = len(calls)
    shared = sf.oneshot(tx, sf.params(model), model=model, batches=batches, group=dist.group.WORLD)
    assert len(calls) - calls_alone < 0.75 * calls_alone
    assert_alike_on_all_ranks(shared)
    assert_near(shared, alone, 1e-4)


RESUMED = sf.chain(sf.sgd(0.5, momentum=0.5), LINKS["movement"], LINKS["groups"])


def saving(folder):
    """The second save is cut off by a kill, so this comes last."""
    place = placer(*layouts()[0])
    sf.distributed.save(folder / "run", {"run": stepped(RESUMED, place, 1), "epoch": 1})
    sf.distributed.save(folder / "run", {"run": stepped(RESUMED, place, 2), "epoch": 2})
    later = {"run": stepped(RESUMED, place, 3), "epoch": 3}
    report(folder)
    if dist.get_rank() == 1:
        torch.distributed.checkpoint.HuggingFaceStorageWriter.write_data = lambda *_: os.kill(
            os.getpid(), 9
        )
    with contextlib.suppress(RuntimeError):  # the others lose their connection to it
        sf.distributed.save(folder / "run", later)
    os._exit(1)


def resuming(folder):
    place = placer(*layouts()[1])
    saved = sf.distributed.load(
        folder / "run", like={"run": stepped(RESUMED, place, 0), "epoch": 0}
    )
    assert saved["epoch"] == 2
    run = stepped(RESUMED, place, run=(*saved["run"], 2))
    assert_same(map_tensors(gather_full, run), stepped(RESUMED, torch.clone))


RESULTS = {}


@contextlib.contextmanager
def noting(case):
    try:
        yield
    except Exception:
        RESULTS[current] += f"{case}: {traceback.format_exc(-4)}\n"


def report(folder):
    (folder / f"{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(RESULTS))
    dist.barrier()


if __name__ == "__main__":
    import datetime

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    for current in sys.argv[2:]:
        RESULTS[current] = ""
        torch.manual_seed(0)
        with noting(current):
            globals()[current](Path(sys.argv[1]))
    report(Path(sys.argv[1]))
    dist.destroy_process_group()
