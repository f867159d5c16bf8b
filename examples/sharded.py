"""Prune and quantize under FSDP2: torchrun --nproc-per-node 2 examples/sharded.py [FOLDER]

With a folder it keeps a checkpoint there, and resumes from it on any number of ranks.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import sparsefn as sf

STEPS, BATCH = 300, 96

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
)
mesh = init_device_mesh("cpu", (ranks,))
for part in (*model[::2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

weights = sf.weights(model)
tx = sf.chain(
    sf.prune(weights, 0.9, start=20, end=200, budget=sf.budgets.global_threshold()),
    sf.quantize(weights, sf.formats.integer(8)),
)
handle = sf.attach(tx, model, optimizer)


def run():
    return {"torch": get_state_dict(model, optimizer), "sparsefn": handle.state_dict()}


folder = Path(sys.argv[1]) if len(sys.argv) > 1 else None
if folder and (folder / "latest.json").exists():
    saved = sf.distributed.load(folder, like=run())
    own, moments = saved["torch"]
    set_state_dict(model, optimizer, model_state_dict=own, optim_state_dict=moments)
    handle.load_state_dict(saved["sparsefn"])

for step in range(handle.metrics()["step"], STEPS):
    rows = torch.randint(1400, (BATCH,), generator=torch.Generator().manual_seed(step))[rank::ranks]
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimizer.step()
    if (step + 1) % 100 == 0:
        if folder:
            sf.distributed.save(folder, run())
        with torch.no_grad():
            accuracy = (model(x[1400:]).argmax(1) == y[1400:]).float().mean()
        sparsity = handle.metrics()["sparsity"]
        if rank == 0:
            print(f"step {step + 1}: sparsity {sparsity:.1%}, test accuracy {accuracy:.1%}")

small = handle.finalize()  # which gathers it, so every rank calls it
if rank == 0:
    sf.save("digits-sharded.safetensors", small)
dist.destroy_process_group()
