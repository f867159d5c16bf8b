"""The zoo: real architectures with random weights, in which signals neither die nor explode."""

from collections.abc import Mapping

import torch

import sparsefn as sf
from tests.zoo import sequences, vision

_VISION = """resnet mobilenet_v2 mobilenet_v3 efficientnet convnext convnext_v2 shufflenet_v2 densenet
regnet nfnet swin vit_timm vit_torchvision vit_transformers deeplab unet pixel_shuffle retinanet yolo detr
clip"""
_SEQUENCES = "bert t5 whisper whisper_step wav2vec2 lstm gru"
ZOO = {name: getattr(vision, name) for name in _VISION.split()}
ZOO |= {name: getattr(sequences, name) for name in _SEQUENCES.split()}


def build(make):
    """A model in eval mode, and a function from a number of rows to a batch."""
    torch.manual_seed(0)
    model, batch = make()
    with torch.no_grad():
        _redraw(model.eval())
        norms = [module for module in model.modules() if hasattr(module, "num_batches_tracked")]
        for norm in norms:
            norm.train().momentum = 1.0
        called(model, batch(32))
        for norm in norms:
            norm.eval().momentum = 0.1
    return model, batch


def _redraw(model):
    """Libraries start heads, gains and branches at or near zero, where any export would look right."""
    layers = sf.weights(model)
    for name, leaf in model.named_parameters():
        if name in layers:
            layout = layers[name]
            inputs = layout.features(leaf.shape)[1] * layout.axes(leaf.shape)[3]
            leaf.normal_(0, inputs**-0.5)
        elif "bias" in name:
            leaf.normal_(0, 0.1)
        elif leaf.numel() > 1 and leaf.min() == leaf.max():
            leaf.uniform_(0.5, 1.0)
        elif leaf.ndim > 1:
            leaf.normal_(0, 0.5)


def arguments(batch):
    return ((), batch) if isinstance(batch, Mapping) else (batch, {})


def called(module, batch):
    """The floating outputs of `module`, in order."""
    args, kwargs = arguments(batch)
    return flat(module(*args, **kwargs))


def called_on(params, buffers, model, batch):
    args, kwargs = arguments(batch)
    out, buffers = sf.call(model, params, buffers, *args, **kwargs)
    return flat(out), buffers


def flat(out):
    if isinstance(out, Mapping | tuple | list):
        return [
            x for part in (out.values() if isinstance(out, Mapping) else out) for x in flat(part)
        ]
    return [out] if isinstance(out, torch.Tensor) and out.is_floating_point() else []


def applied(model, small, batch):
    with torch.no_grad():
        return sf.apply(called_on, small)({}, model, batch)[0]


def errors(found, wanted):
    """The relative error of each output."""
    assert [x.shape for x in found] == [x.shape for x in wanted]
    return [
        float((a - b).detach().norm() / b.detach().norm())
        for a, b in zip(found, wanted, strict=True)
    ]


def w8a8(model):
    uint8 = sf.formats.integer(8, symmetric=False)
    return sf.quantize(sf.weights(model), sf.formats.integer(8), activations=uint8)


def compressed(model, batch):
    """W8A8 in one shot, with the defaults."""
    tx, batches = w8a8(model), [batch(8) for _ in range(4)]
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    return sf.finalize(tx, *result, buffers=sf.buffers(model))


def trained(model, batch):
    """W8A8 after three steps of training, and the float parameters and buffers."""

    def loss(params, buffers, given):
        outputs, buffers = called_on(params, buffers, model, given)
        return sum((x - torch.randn_like(x)).abs().mean() for x in outputs), buffers

    tx = sf.chain(sf.adamw(1e-4), w8a8(model))
    params, buffers = sf.params(model), sf.buffers(model)
    state, step = tx.init(params), sf.make_step(loss, tx, has_aux=True, compile=False)
    model.train()
    for _ in range(3):
        params, state, (_, buffers) = step(params, state, buffers, batch(8))
    model.eval()
    return sf.finalize(tx, params, state, buffers=buffers), params, buffers
