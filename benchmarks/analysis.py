"""Pruning sensitivity and activation statistics, beside SparseML's."""

import torch
import torch.nn.functional as F
from sparseml.pytorch import optim as sparseml
from sparseml.pytorch.utils import LossWrapper

import sparsefn as sf
from benchmarks import workloads
from benchmarks.timing import interleaved, show

LEVELS = (0.0, 0.4, 0.8, 0.9)


def contenders(model, x, y):
    weights, params = sf.weights(model), sf.params(model)
    layers = [name.removesuffix(".weight") for name in weights]

    def loss_fn(params, x, y):
        return F.cross_entropy(torch.func.functional_call(model, params, (x,)), y)

    @torch.no_grad()
    def their_activations():
        watchers = sparseml.ModuleASAnalyzer.analyze_layers(model, layers, None, True, True)
        for _ in range(4):
            model(x)
        for watcher in watchers:
            watcher.inputs_sparsity_mean, watcher.outputs_sparsity_mean, watcher.disable()

    @torch.no_grad()
    def forward():
        return [model(x) for _ in range(4)]

    return {
        "the forward passes alone": (forward, forward),
        "estimate from magnitudes": (
            lambda: sf.analysis.pruning_estimate(params, weights, LEVELS),
            lambda: sparseml.pruning_loss_sens_magnitude(model, LEVELS),
        ),
        "measured loss": (
            lambda: sf.analysis.pruning_loss(loss_fn, params, weights, [(x, y)] * 2, LEVELS),
            lambda: sparseml.pruning_loss_sens_one_shot(
                model,
                [(x, y)] * 2,
                LossWrapper(F.cross_entropy),
                "cpu",
                2,
                LEVELS,
                show_progress=False,
            ),
        ),
        "sparsity of activations": (
            lambda: sf.analysis.activations(model, [x] * 4, statistics=["sparsity"]),
            their_activations,
        ),
        "all statistics of activations": (
            lambda: sf.analysis.activations(model, [x] * 4),
            their_activations,
        ),
    }


def run():
    rows = []
    for name, (model, batch) in {
        "MLP": workloads.mlp(6, 1024, 256),
        "CNN": workloads.cnn(),
    }.items():
        for what, pair in contenders(model.body.eval(), *batch).items():
            ms = interleaved(what, dict(zip(("ours", "theirs"), pair, strict=True)), 3)
            rows.append((name, what, ms["ours"], ms["theirs"], ms["theirs"] / ms["ours"]))
    show("analysis", ("model", "", "sparsefn, ms", "SparseML, ms", "times as fast"), rows)
