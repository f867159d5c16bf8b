"""Sixteen sparsities trained in one `vmap`, beside a loop of separate runs."""

import copy

import torch
from torch.func import functional_call, grad, vmap
from torch.nn.utils import prune as torch_prune

import sparsefn as sf
from benchmarks import workloads
from benchmarks.timing import interleaved, show

STEPS = 50


def run():
    torch.manual_seed(0)
    model, batch = workloads.mlp(3, 64, 32)
    weights, sparsities = sf.weights(model), torch.linspace(0.2, 0.95, 16)

    def ours(sparsity):
        tx, params = sf.chain(sf.adamw(1e-3), sf.prune(weights, sparsity)), sf.params(model)
        state = tx.init(params)
        for _ in range(STEPS):
            grads = grad(lambda params: functional_call(model, params, batch))(params)
            updates, state = tx.update(grads, state, params)
            params = sf.apply_updates(params, updates)
        return params

    def stock(sparsity):
        twin = copy.deepcopy(model)
        for layer in twin.body[::2]:
            torch_prune.l1_unstructured(layer, "weight", sparsity)
        optimizer = torch.optim.AdamW(twin.parameters(), 1e-3, fused=True)
        for _ in range(STEPS):
            optimizer.zero_grad()
            twin(*batch).backward()
            optimizer.step()

    ms = interleaved(
        "sweep",
        {
            "one vmap": lambda: vmap(ours)(sparsities),
            "a loop of the same runs": lambda: list(map(ours, sparsities.tolist())),
            "a loop of stock PyTorch runs": lambda: list(map(stock, sparsities.tolist())),
        },
        rounds=3,
    )
    show(
        "sweep",
        ("how", "ms", "over vmap"),
        [(name, t, t / ms["one vmap"]) for name, t in ms.items()],
    )
