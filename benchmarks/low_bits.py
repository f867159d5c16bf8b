"""4-bit weights and activations on Fashion-MNIST, beside float and brevitas on the same batches.

Every weight has 4 bits and a scale per output. Every layer's input has 4 bits, but the image has 8.
"""

import importlib.util
import tempfile
import time
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

import sparsefn as sf
from benchmarks.timing import show
from examples.fashion_mnist import BATCH, DATA, accuracy, network, read, train

STEPS = 3000
RATE = sf.schedules.warmup(sf.schedules.cosine(1e-2, STEPS), STEPS // 30)


def ours(model, images, labels, quantized=True):
    tx = sf.adamw(RATE, weight_decay={sf.weights(model): 0.05, "*": 0.0})
    if quantized:
        inputs = {"0.0.weight": sf.formats.integer(8), "*": sf.formats.integer(4, symmetric=False)}
        weights = sf.weights(model)
        tx = sf.chain(
            tx,
            sf.quantize(weights, sf.formats.integer(4)),
            sf.quantize_activations(weights, inputs, scales=sf.scales.learned()),
        )
    with tempfile.TemporaryDirectory() as folder:
        small = train(model, tx, images, labels, STEPS, Path(folder, "sparsefn"))
    return sf.apply(lambda params, x: sf.call(model.eval(), params, {}, x)[0], small)


def brevitas(model, images, labels):
    from brevitas import nn as qnn
    from brevitas import quant

    generator = torch.get_rng_state()
    for name, layer in list(model.named_modules()):
        first = name == "0.0"
        options = {
            "weight_quant": quant.Int8WeightPerChannelFloat,
            "weight_bit_width": 4,
            "input_quant": quant.Int8ActPerTensorFloat if first else quant.Uint8ActPerTensorFloat,
            "input_bit_width": 8 if first else 4,
        }
        if isinstance(layer, nn.Conv2d):
            sizes = layer.in_channels, layer.out_channels, 3, layer.stride, 1
            twin = qnn.QuantConv2d(*sizes, bias=False, **options)
        elif isinstance(layer, nn.Linear):
            twin = qnn.QuantLinear(layer.in_features, layer.out_features, True, **options)
        else:
            continue
        twin.weight, twin.bias = layer.weight, layer.bias
        model.set_submodule(name, twin)
    torch.set_rng_state(generator)

    decayed = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": decayed, "weight_decay": 0.05}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    for step in track(range(STEPS), "brevitas"):
        for group in optimizer.param_groups:
            group["lr"] = float(RATE(torch.tensor(step)))
        rows = torch.randint(len(images), (BATCH,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    return model.eval()


def run(only=None):
    contenders = {"float": lambda *given: ours(*given, quantized=False), "sparsefn": ours}
    if importlib.util.find_spec("brevitas"):
        contenders["brevitas"] = brevitas
    rows = []
    for name, fit in contenders.items():
        if not only or name in only:
            torch.manual_seed(0)
            began = time.perf_counter()
            predict = fit(network(), *read(DATA, "train"))
            seconds = time.perf_counter() - began
            rows.append((name, 100 * accuracy(predict, *read(DATA, "t10k")), seconds))
    show("W4A4 on Fashion-MNIST", ("training", "accuracy, %", "seconds"), rows)
