"""Static int8 weights and activations with no training: accuracy, and the time to calibrate."""

import copy
import functools
import importlib.util

import torch
from torch import nn

import sparsefn as sf
from benchmarks import pretrained
from benchmarks.timing import interleaved, show

INT8, UINT8 = sf.formats.integer(8), sf.formats.integer(8, symmetric=False)


def shipped(tx, model, batches, **options):
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, **options)
    return sf.finalize(tx, *result, buffers=sf.buffers(model))


def chains(model, example):
    weights = sf.weights(model)
    convolutional = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    graph = ("inputs", "outputs", "adds", *([] if convolutional else ["attention"]))
    return {
        "symmetric inputs": sf.quantize(weights, INT8, activations=INT8),
        "asymmetric inputs": sf.quantize(weights, INT8, activations=UINT8),
        "asymmetric, min-max, no solver": sf.quantize(
            weights, INT8, activations=UINT8, scales=sf.scales.min_max()
        ),
        "the whole graph": sf.chain(
            *([sf.fold_batch_norm(model, example)] if convolutional else []),
            sf.quantize(weights, INT8),
            sf.quantize_activations(weights, UINT8, at=graph),
        ),
    }


def run(data, only=None):
    tasks = {
        "ResNet-50": pretrained.imagenet,
        "DistilBERT": lambda: pretrained.sst2(data),
        "Fashion-MNIST": pretrained.fashion,
    }
    for name in [name for name in tasks if not only or name in only]:
        model, batches, score = tasks[name]()
        rows = [("float", score(pretrained.forward_of(model)))]
        for label, tx in chains(model, batches[0]).items():
            solver = sf.solvers.nearest() if "no solver" in label else None
            small = shipped(tx, model, batches, solver=solver)
            rows.append((label, score(pretrained.forward_of(model, small))))
        show(f"W8A8 {name}", ("activations", "%"), rows)


@torch.no_grad()
def observed(model, batches, observer):
    """A peer's calibration: an observer on each layer's input, and one by channel on its weight."""
    from torch.ao.quantization import PerChannelMinMaxObserver

    model, observers = copy.deepcopy(model), []
    for layer in [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]:
        layer.watch, rows = observer(), PerChannelMinMaxObserver(dtype=torch.qint8)
        layer.register_forward_pre_hook(lambda layer, args: layer.watch(args[0]))
        rows(layer.weight)
        observers += [layer.watch, rows]
    for batch in batches:
        model(**batch)
    return [each.calculate_qparams() for each in observers]


def timing():
    from torch.ao import quantization as ao

    from benchmarks.workloads import build

    observers = {"torch.ao histogram": ao.HistogramObserver, "torch.ao min-max": ao.MinMaxObserver}
    if importlib.util.find_spec("torchao"):
        from torchao.quantization import pt2e

        observers["torchao histogram"] = pt2e.HistogramObserver
    classifier, (ids, mask, _) = build("distilbert")
    workloads = {
        "ResNet-50, 48 images": pretrained.imagenet()[:2],
        "DistilBERT, 256 sentences": (
            classifier.body.eval(),
            [{"input_ids": ids, "attention_mask": mask}] * 8,
        ),
    }
    for title, (model, batches) in workloads.items():
        runs = {
            name: lambda given=(model, batches, observer): observed(*given)
            for name, observer in observers.items()
        }
        ways = {
            "sparsefn": None,
            "sparsefn least squares": sf.scales.least_squares(),
            "sparsefn min-max": sf.scales.min_max(),
        }
        for name, scales in ways.items():
            tx = sf.quantize(sf.weights(model), INT8, activations=UINT8, scales=scales)
            runs[name] = functools.partial(shipped, tx, model, batches, solver=sf.solvers.nearest())
        show(f"calibrating {title}", ("", "ms"), interleaved(title, runs, rounds=3).items())
