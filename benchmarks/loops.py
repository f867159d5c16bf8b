"""An ordinary loop with fused AdamW: through `sf.attach`, beside PyTorch's own tools and SparseML."""

import copy
import importlib.util
from functools import partial

import torch

import sparsefn as sf
from benchmarks import workloads
from benchmarks.contenders import peer, torch_ao
from benchmarks.timing import interleaved, show
from benchmarks.workloads import SPARSITY

RECIPE = f"""
modifiers:
  - !GMPruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: {SPARSITY}
    final_sparsity: {SPARSITY}
    start_epoch: 0
    end_epoch: 1
    update_frequency: 1
"""


def looping(model, batch, attach):
    model = copy.deepcopy(model)
    optimizer = attach(model, torch.optim.AdamW(model.parameters(), 1e-3, fused=True))

    def step():
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    step(), step()
    return step


def ours(model, optimizer, quantize=False):
    weights = sf.weights(model)
    links = [sf.prune(weights, SPARSITY), *[sf.quantize(weights, sf.formats.integer(8))] * quantize]
    sf.attach(sf.chain(*links), model, optimizer)
    return optimizer


def sparseml(model, optimizer):
    from sparseml.pytorch.optim import ScheduledModifierManager

    return ScheduledModifierManager.from_yaml(RECIPE).modify(model, optimizer, steps_per_epoch=1)


def run(workload, only=None):
    contenders = {
        "dense": partial(peer, prune=False),
        "sparsefn pruned": partial(looping, attach=ours),
        "torch pruned": peer,
        "sparsefn pruned, int8": partial(looping, attach=partial(ours, quantize=True)),
        "torch.ao pruned, int8": partial(peer, quantizer=torch_ao),
    }
    if importlib.util.find_spec("sparseml"):
        contenders["SparseML pruned"] = partial(looping, attach=sparseml)
    model, batch = workloads.build(workload)
    steps = {
        name: make(model, batch)
        for name, make in contenders.items()
        if not only or name in only or name == "dense"
    }
    ms = interleaved(workload, steps, 7)
    rows = [(name, ms[name], ms[name] / ms["dense"], ms[name] - ms["dense"]) for name in ms]
    show(f"{workload} in an ordinary loop", ("", "ms", "times dense", "overhead, ms"), rows)
