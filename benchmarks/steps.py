"""The training step of each contender on one workload."""

import torch

from benchmarks import workloads
from benchmarks.contenders import contenders, with_activations
from benchmarks.timing import interleaved, seconds, show

QUANTIZERS = ("torch.ao", "torchao", "brevitas")


def run(workload, only=None, field=contenders):
    torch.compiler.reset()
    model, batch = workloads.build(workload)
    steps, waits, failures = {}, {}, []
    for name, make in field().items():
        if only and name not in only:
            continue
        try:
            step = make(model, batch)
            waits[name], steps[name] = seconds(step), step
        except Exception as error:
            if name.startswith("sparsefn"):
                raise
            failures.append((name, "fails", "", type(error).__name__))
    ms = interleaved(workload, steps)
    paths = {name: step.tuned.path for name, step in steps.items() if hasattr(step, "tuned")}
    rows = [(name, ms[name], waits[name], paths.get(name) or "") for name in steps]
    show(workload, ("step", "ms", "first step, s", "path"), rows + failures)
    if {"sparsefn", "dense", "dense compiled", "torch.ao", "torch.ao compiled"} <= set(ms):
        show(f"{workload}: ratios", ("what", "ratio"), ratios(ms))


def ratios(ms):
    ours, dense, dense_compiled = ms["sparsefn"], ms["dense"], ms["dense compiled"]
    eager = min(ms[name] for name in QUANTIZERS if name in ms)
    compiled = min(ms[f"{name} compiled"] for name in QUANTIZERS if f"{name} compiled" in ms)
    rows = [
        ("fastest eager peer / sparsefn", eager / ours),
        ("fastest compiled peer / sparsefn", compiled / ours),
        ("overhead over dense: ours / eager peer's", (ours - dense) / (eager - dense)),
        (
            "over dense compiled: ours / compiled peer's",
            (ours - dense_compiled) / (compiled - dense_compiled),
        ),
    ]
    pairs = [
        ("sparsefn pruned", "dense"),
        ("sparsefn by hand", "torch.ao"),
        ("sparsefn", "sparsefn dense"),
    ]
    return rows + [(f"{a} / {b}", ms[a] / ms[b]) for a, b in pairs if a in ms and b in ms]


def with_inputs(workload, only=None):
    run(workload, only, with_activations)
