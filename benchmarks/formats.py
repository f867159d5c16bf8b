"""Encoding a 4096 by 4096 weight and decoding it, beside torchao, whose values must be ours."""

import torch

import sparsefn as sf
from benchmarks.timing import interleaved, show

F = sf.formats


def peers():
    """By format, torchao's `weight -> encoded` and `encoded -> weight`."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, PerRow, to_nf4
    from torchao.quantization import quant_primitives as primitives

    def integers(block, top):
        def encode(w):
            scale, zero = primitives.choose_qparams_affine(
                w, primitives.MappingType.SYMMETRIC, block, torch.int8, -top, top
            )
            return (
                primitives.quantize_affine(w, block, scale, zero, torch.int8, -top, top),
                scale,
                zero,
            )

        return encode, lambda e: primitives.dequantize_affine(
            e[0], block, *e[1:], torch.int8, -top, top
        )

    def eight_bits(dtype):
        return lambda w: Float8Tensor.from_hp(w, dtype, PerRow()), lambda e: e.dequantize()

    return {
        F.integer(8): integers((1, 4096), 127),
        F.integer(4, group=64): integers((1, 64), 7),
        F.fp8(): eight_bits(torch.float8_e4m3fn),
        F.fp8("e5m2"): eight_bits(torch.float8_e5m2),
        F.nf4(): (to_nf4, lambda e: e.get_original_weight()),
        F.mxfp4(): (
            lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2),
            lambda e: e.dequantize(torch.float32),
        ),
        F.nvfp4(): (
            lambda w: NVFP4Tensor.to_nvfp4(
                w, per_tensor_scale=per_tensor_amax_to_scale(w.abs().max())
            ),
            lambda e: e.dequantize(torch.float32),
        ),
        F.ternary(): None,
        F.bfloat16(): None,
    }


def row(w, format, peer):
    tx = sf.quantize("*", format)

    def encode():
        return sf.finalize(tx, w, tx.init(w))

    leaf = encode()
    runs = {"encode": encode, "decode": leaf.dense}
    if peer is None:
        return format.name, *interleaved(format.name, runs, rounds=3).values()
    theirs = peer[0](w)
    runs |= {"their encode": lambda: peer[0](w), "their decode": lambda: peer[1](theirs)}
    same = torch.isclose(leaf.dense(), peer[1](theirs), rtol=1e-5, atol=0).double().mean()
    if format == F.nf4():  # torchao rounds its scales too, so only the codes can be compared
        codes = torch.stack([theirs.quantized_data >> 4, theirs.quantized_data & 15], 1).view_as(w)
        same = (codes == leaf.values).double().mean()
    return format.name, *interleaved(format.name, runs, rounds=3).values(), f"{same:.4%}"


def run():
    w = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    columns = "format", "encode, ms", "decode", "torchao encode", "torchao decode", "same values"
    show("formats", columns, [row(w, format, peer) for format, peer in peers().items()])
