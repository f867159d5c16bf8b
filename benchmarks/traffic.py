"""Bytes exchanged and held for sharded pruning.

MALLOC_MMAP_THRESHOLD_=65536 torchrun --nproc-per-node 4 -m benchmarks.traffic
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparsefn as sf
from benchmarks.footprint import extra_peak


class Traffic(TorchDispatchMode):
    """The bytes that this rank hands to each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that what it does to its shards is seen
        if "c10d" in func.namespace and "wait" not in func.__name__:
            self.sizes.append(
                sum(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            )
        return func(*args, **(kwargs or {}))


def measured(tx, leaves, rows):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shard = lambda: DTensor.from_local(torch.randn(rows // mesh.size(), 1024), mesh, [Shard(0)])  # noqa: E731
    params, grads = ({str(at): shard() for at in range(leaves)} for _ in range(2))
    state, own = tx.init(params), leaves * rows * 1024 // mesh.size()
    held = sum(getattr(x, "_local_tensor", x).nbytes for x in tree_leaves(state))
    peak = extra_peak(lambda: tx.update(grads, state, params)) * 2**20
    with Traffic() as refresh:
        _, state = tx.update(grads, state, params)
    with Traffic() as between:
        tx.update(grads, state, params)
    return {
        "collectives": len(refresh.sizes),
        "bytes_for_a_refresh": sum(refresh.sizes),
        "bytes_between": sum(between.sizes),
        "state_bytes_for_each_weight": held / own,
        "more_in_a_refresh": peak / own,
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    pruners = {
        "global": sf.prune("*", 0.9, budget=sf.budgets.global_threshold()),
        "uniform": sf.prune("*", 0.9),
        "2:4": sf.prune("*", 0.5, pattern=sf.patterns.n_of_m(2, 4)),
    }
    rows = {
        f"{name}, {leaves} leaves of {size} by 1024": measured(tx, leaves, size)
        for name, tx in pruners.items()
        for leaves, size in ((8, 1024), (8, 10240), (80, 1024))
    }
    if dist.get_rank() == 0:
        print(sf.Table(rows, f"On each of {dist.get_world_size()} ranks"))
    dist.destroy_process_group()
