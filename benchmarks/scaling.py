"""Each feature through each interface, on a tiny model, a usual one, and two ten times as large."""

import contextlib
import copy
import ctypes
import functools
import io

import torch
from torch import nn
from torch.func import functional_call, grad

import sparsefn as sf
from benchmarks.footprint import extra_peak
from benchmarks.timing import seconds, show
from sparsefn.cli.main import main

SIZES = {"tiny": (2, 32), "usual": (6, 320), "wide": (6, 1024), "deep": (60, 320)}
F, P, S = sf.formats, sf.patterns, sf.scores
INT8, UINT8, INT4 = F.integer(8), F.integer(8, symmetric=False), F.integer(4, group=32)
EACH = {"end": 10**6, "every": 1, "initial": 0.4}  # a refresh at each step
LINKS = {
    "dense": lambda w: sf.chain(),
    "prune, held": lambda w: sf.prune(w, 0.8),
    "prune, refreshing": lambda w: sf.prune(w, 0.8, **EACH),
    "global fisher": lambda w: sf.prune(
        w, 0.8, score=S.fisher(), budget=sf.budgets.global_threshold(), **EACH
    ),
    "2:4": lambda w: sf.prune(w, 0.5, pattern=P.n_of_m(2, 4), **EACH),
    "rigl": lambda w: sf.rigl(w, 0.8, end=10**6, every=1),
    "straight through": lambda w: sf.straight_through(w, 0.8, end=10**6),
    "int8": lambda w: sf.quantize(w, INT8),
    "int8 with inputs": lambda w: sf.quantize(w, INT8, activations=UINT8),
    "int4, learned": lambda w: sf.quantize(w, INT4, scales=sf.scales.learned()),
    "nvfp4": lambda w: sf.quantize(w, F.nvfp4()),
    "lora": lambda w: sf.lora(w, 8),
    "sparse activations": lambda w: sf.prune_activations(w, 0.5),
    "lasso, average": lambda w: sf.chain(sf.average(0.9), sf.group_lasso(w, 1e-4, P.filters())),
}


class Problem:
    def __init__(self, layers, width):
        torch.manual_seed(0)
        parts = (p for _ in range(layers) for p in (nn.Linear(width, width), nn.LeakyReLU(0.5)))
        self.model, self.batches = nn.Sequential(*parts), list(torch.randn(4, 64, width))
        for layer in self.model[::2]:
            nn.init.kaiming_normal_(layer.weight, 0.5)
        self.params, self.weights, self.x = (
            sf.params(self.model),
            sf.weights(self.model),
            self.batches[0],
        )
        self.tx = sf.chain(sf.prune(self.weights, 0.5), sf.quantize(self.weights, INT4))
        self.run = sf.oneshot(self.tx, self.params)
        self.small = sf.finalize(self.tx, *self.run)
        sf.save("small.safetensors", self.small)

    def loss(self, params, x):
        return functional_call(self.model, params, (x,)).square().mean()

    def calibrated(self, tx):
        return sf.oneshot(tx, self.params, model=self.model, batches=self.batches)


def functional(p, links, **options):
    tx = sf.chain(sf.adamw(1e-4), links)

    def by_hand(params, state, x):
        grads, (_, seen) = grad(tx.wrap(p.loss, state), has_aux=True)(params, x)
        updates, state = tx.update(grads, state, params, seen=seen)
        return sf.apply_updates(params, updates), state

    step = sf.make_step(p.loss, tx, donate=True, **options) if options else by_hand
    run = [sf.params(p.model), tx.init(p.params, model=p.model, example=p.x)]

    def once():
        run[:] = step(*run, p.x)[:2]

    return once


def attached(p, links):
    model = copy.deepcopy(p.model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    sf.attach(links, model, optimizer, example=p.x)

    def once():
        optimizer.zero_grad()
        model(p.x).square().mean().backward()
        optimizer.step()

    return once


def shrunk(p):
    tx = sf.prune(groups := sf.channels(p.model, p.x), 0.5)
    return sf.shrink(p.model, sf.finalize(tx, *sf.oneshot(tx, p.params)), groups)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(list(words)) == 0


INTERFACES = {
    "by-hand": functional,
    "eager": lambda p, links: functional(p, links, compile=False),
    "attach": attached,
    "compiled": lambda p, links: functional(p, links, compile=True),
}
A = sf.analysis
JOBS = {
    "oneshot, no data": lambda p: sf.oneshot(p.tx, p.params),
    "oneshot, refit": lambda p: p.calibrated(p.tx),
    "oneshot, W8A8": lambda p: p.calibrated(sf.quantize(p.weights, INT8, activations=UINT8)),
    "finalize": lambda p: sf.finalize(p.tx, *p.run),
    "save": lambda p: sf.save("small.safetensors", p.small),
    "load": lambda p: sf.load("small.safetensors"),
    "export.module": lambda p: sf.export.module(p.model, p.small),
    "export.onnx": lambda p: sf.export.onnx(p.model, p.small, p.x, "model.onnx"),
    "channels, shrink": shrunk,
    "recipes": lambda p: (
        sf.recipes.load({"chain": [{"prune": {"sparsity": dict.fromkeys(p.weights, 0.5)}}]})
        .build(p.model)
        .init(p.params)
    ),
    "layers": lambda p: A.layers(p.model, p.small, p.x),
    "activations": lambda p: A.activations(p.model, p.batches),
    "compare": lambda p: A.compare(p.model, p.small, p.batches),
    "pruning_estimate": lambda p: A.pruning_estimate(p.params, p.weights),
    "pruning_loss": lambda p: A.pruning_loss(p.loss, p.params, p.weights, [p.x], [0.5]),
    "quantization_error": lambda p: A.quantization_error(p.model, p.small, [p.x]),
    "hessian_traces": lambda p: A.hessian_traces(p.loss, p.params, p.weights, [p.x], probes=2),
    "tune": lambda p: sf.tune(p.model, lambda f: f(p.x).sum(), batches=p.batches, max_bits=4),
    "report": lambda p: sf.report(p.model, p.small, batches=p.batches),
    "sparsefn inspect": lambda p: command("inspect", "small.safetensors"),
}


def measured(fn):
    """The least milliseconds, and the rise in memory. The first call warms up, unless it is long."""
    times = []
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed is used again unseen
    peak = extra_peak(lambda: times.append(seconds(fn)))
    repeats = 0 if times[0] > 4 else max(1, min(10, int(0.2 / times[0])))
    return 1000 * min([*times, *(seconds(fn) for _ in range(repeats))]), peak


def run(only=None):
    """`only` names interfaces or "jobs", and may name rows. Compiling all rows takes an hour."""
    only = only or ()
    tables = [name for name in (*INTERFACES, "jobs") if name in only]
    for table in tables or ("by-hand", "eager", "attach", "jobs"):
        rows = JOBS if table == "jobs" else LINKS
        names = [name for name in rows if name in only] or list(rows)
        ms, peaks = {name: {} for name in names}, {name: [] for name in names}
        for size, shape in SIZES.items():
            p = Problem(*shape)
            for name in names:
                if table == "jobs":
                    job = functools.partial(rows[name], p)
                else:
                    job = INTERFACES[table](p, rows[name](p.weights))
                    job(), job()
                ms[name][size], peak = measured(job)
                peaks[name].append(round(peak))
        cells = [
            (
                name,
                *t.values(),
                t["wide"] / t["usual"],
                t["deep"] / t["usual"],
                str(peaks[name][1:]),
            )
            for name, t in ms.items()
        ]
        show(f"{table}, in ms", ("", *SIZES, "wide/usual", "deep/usual", "more MB"), cells)
