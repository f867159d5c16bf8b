"""One training step with AdamW, by each library: `(model, batch) -> step()`."""

import copy
import importlib.util
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, grad
from torch.nn.utils.parametrize import register_parametrization

import sparsefn as sf
from benchmarks.workloads import SPARSITY

UINT8 = sf.formats.integer(8, symmetric=False)


def ours(model, batch, *, prune=True, quantize=True, activations=None, by_hand=False, **options):
    weights = sf.weights(model)
    links = [sf.prune(weights, SPARSITY)] * prune
    links += [sf.quantize(weights, sf.formats.integer(8), activations=activations)] * quantize
    tx = sf.chain(sf.adamw(1e-3), *links)
    params, buffers = sf.params(model), sf.buffers(model)
    state = tx.init(params)

    def loss_fn(params, buffers, *batch):
        if buffers:
            return sf.call(model, params, buffers, *batch)
        return functional_call(model, params, batch), buffers

    def hand_written(params, state, *batch):
        wrapped = tx.wrap(loss_fn, state, has_aux=True)
        grads, (out, seen) = grad(wrapped, has_aux=True)(params, *batch)
        updates, state = tx.update(grads, state, params, seen=seen)
        return sf.apply_updates(params, updates), state, out

    tuned = sf.make_step(loss_fn, tx, has_aux=True, donate=True, **options)

    def step():
        nonlocal params, state, buffers
        run = hand_written if by_hand else tuned
        params, state, (_, buffers) = run(params, state, buffers, *batch)

    step.tuned = tuned
    return step


class Mask(nn.Module):
    def __init__(self, weight):
        super().__init__()
        threshold = weight.abs().flatten().kthvalue(round(SPARSITY * weight.numel())).values
        self.register_buffer("mask", (weight.abs() > threshold).to(weight.dtype))

    def forward(self, weight):
        return weight * self.mask


def torch_ao(layer):
    from torch.ao import quantization as ao

    return ao.FusedMovingAvgObsFakeQuantize(
        ao.MovingAveragePerChannelMinMaxObserver,
        quant_min=-128,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )


class Plain(nn.Module):
    """What a user would write for the compiler, with no library."""

    def __init__(self, layer):
        super().__init__()

    def forward(self, weight):
        rows = weight.detach().flatten(1)
        scale = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return weight + ((rows / scale).round() * scale - rows).view_as(weight)


class TorchAO(nn.Module):
    def __init__(self, layer):
        from torchao.quantization import qat

        super().__init__()
        self.rows = qat.IntxFakeQuantizer(qat.IntxFakeQuantizeConfig(torch.int8, "per_channel"))

    def forward(self, weight):
        return self.rows(weight.flatten(1)).view_as(weight)


class Brevitas(nn.Module):
    def __init__(self, layer):
        from brevitas.nn import QuantLinear
        from brevitas.quant import Int8WeightPerChannelFloat

        super().__init__()
        outputs, inputs = layer.weight.flatten(1).shape
        host = QuantLinear(inputs, outputs, False, weight_quant=Int8WeightPerChannelFloat)
        self.rows = host.weight_quant.tensor_quant

    def forward(self, weight):
        return self.rows(weight.flatten(1))[0].view_as(weight)


def torch_ao_input():
    from torch.ao import quantization as ao

    return ao.FusedMovingAvgObsFakeQuantize(ao.MovingAverageMinMaxObserver, 0, 255)


def torchao_input():
    """Per token: its training quantizer has no scale for a whole tensor."""
    from torchao.quantization import qat

    return qat.IntxFakeQuantizer(
        qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    )


def brevitas_input():
    from brevitas.nn import QuantIdentity

    # Its quick, steady state: after the first steps it no longer takes percentiles.
    return QuantIdentity(collect_stats_steps=2)


def peer(model, batch, *, prune=True, quantizer=None, inputs=None, compiled=False):
    model = copy.deepcopy(model)
    for layer in [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]:
        if prune:
            register_parametrization(layer, "weight", Mask(layer.weight.detach()))
        if quantizer:
            register_parametrization(layer, "weight", quantizer(layer))
        if inputs:
            layer.rounding = inputs()
            layer.register_forward_pre_hook(lambda layer, args: layer.rounding(args[0]))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step():
        optimizer.zero_grad()
        forward(*batch).backward()
        optimizer.step()

    return step


def with_activations():
    """All that are installed, by name: int8 weights and inputs, with no pruning."""
    peers = {"dense": {}, "torch.ao": {"quantizer": torch_ao, "inputs": torch_ao_input}}
    for name, quantizer, inputs in (
        ("torchao", TorchAO, torchao_input),
        ("brevitas", Brevitas, brevitas_input),
    ):
        if importlib.util.find_spec(name):
            peers[name] = {"quantizer": quantizer, "inputs": inputs}
    return {
        "sparsefn": partial(ours, prune=False, activations=UINT8),
        "sparsefn dense": partial(ours, prune=False, quantize=False),
        **{n: partial(peer, **o, prune=False) for n, o in peers.items()},
        **{
            f"{n} compiled": partial(peer, **o, prune=False, compiled=True)
            for n, o in peers.items()
        },
    }


def contenders():
    """All that are installed, by name."""
    peers = {"dense": {"prune": False}, "pruned": {}, "torch.ao": {"quantizer": torch_ao}}
    peers["plain"] = {"quantizer": Plain}
    for name, quantizer in (("torchao", TorchAO), ("brevitas", Brevitas)):
        if importlib.util.find_spec(name):
            peers[name] = {"quantizer": quantizer}
    return {
        "sparsefn": ours,
        "sparsefn pruned": partial(ours, quantize=False),
        "sparsefn dense": partial(ours, prune=False, quantize=False),
        "sparsefn compile=False": partial(ours, compile=False),
        "sparsefn by hand": partial(ours, by_hand=True),
        **{name: partial(peer, **options) for name, options in peers.items()},
        **{
            f"{n} compiled": partial(peer, **o, compiled=True)
            for n, o in peers.items()
            if n != "pruned"
        },
    }
