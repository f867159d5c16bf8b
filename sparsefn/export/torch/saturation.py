"""Exact int8 products on x86 without VNNI, which adds each two neighbouring products in 16 bits.

Such a sum cannot saturate if the two weights add up to at most 128. In trained layers all but about
one pair in a hundred do. So the excess of the others is taken out, and multiplied as a sparse matrix.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.torch_compat import kernels

_WHOLE_VECTORS = 16  # with a multiple of so many channels, oneDNN pairs 0 with 1, 2 with 3
_TILE = 2**18  # of the outputs that are transposed together, so that they stay in the cache


class Remainder(NamedTuple):
    """What was taken out of a weight, as compressed rows.

    Attributes:
        columns: positions in a matrix's inputs. For a window, they index `taps`.
        taps: the channel and the position in the window of each input that is needed.
    """

    starts: Tensor
    columns: Tensor
    values: Tensor
    taps: tuple[Tensor, ...]

    def add_linear(self, out: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
        """Adds `rows @ remainder.T * scale` to `out`."""
        step = max(64, _TILE // max(out.shape[1], rows.shape[1]))
        tiles: Any = [(rows, out)]
        if rows.shape[0] > step:
            tiles = zip(rows.split(step), out.split(step), strict=True)
        for tile, target in tiles:
            target.addcmul_(self._product(_transposed(tile.float())), scale)
        return out

    def add_convolution(
        self, out: Tensor, inputs: Tensor, scale: Tensor, geometry: kernels.Geometry
    ) -> Tensor:
        """Adds the convolution of padded `inputs` to `out`, which has its channels last."""
        rows, axes = out.movedim(1, -1).view(len(out), -1, len(scale)), range(2, out.ndim)
        if not self.taps:
            if max(geometry.stride) > 1:
                inputs = inputs[:, :, *(slice(None, None, step) for step in geometry.stride)]
            self.add_linear(rows.flatten(0, 1), inputs.movedim(1, -1).flatten(0, -2), scale)
            return out
        for image, target in zip(inputs, rows, strict=True):
            planes = _transposed(image.movedim(0, -1).flatten(0, -2).float()).view(1, *image.shape)
            for axis, step, gap in zip(axes, geometry.stride, geometry.dilation, strict=True):
                span = (out.shape[axis] - 1) * step + 1
                planes = planes.unfold(axis, span, gap)[..., ::step]
            target.addcmul_(self._product(planes[0][self.taps].flatten(1)), scale)
        return out

    def _product(self, table: Tensor) -> Tensor:
        """`(remainder @ table).T`: each output is a weighted bag of the table's rows."""
        bags = torch.embedding_bag(table, self.columns, self.starts, per_sample_weights=self.values)
        return _transposed(bags[0])


def saturates() -> bool:
    return not kernels.has_exact_int8(torch.device("cpu"))


def split_codes(codes: Tensor, groups: int = 1) -> tuple[Tensor, Remainder | None]:
    """Codes that cannot saturate on this CPU, and what they lack of `codes`."""
    if not saturates():
        return codes, None
    # Kernels run along the channels, and then along the window.
    whole = codes.movedim(1, -1).flatten(1)
    safe, has_window = whole.short(), whole.shape[1] > codes.shape[1]
    is_aligned = groups == 1 and codes.shape[1] % _WHOLE_VECTORS == 0
    for start in (0,) if is_aligned else (0, 1):  # other kernels may start a pair anywhere
        left, right = safe[:, start:-1:2], safe[:, start + 1 :: 2]
        total = left + right
        excess = total - total.clamp(-128, 128)
        from_left = excess * (left.abs() > right.abs())
        left -= from_left
        right -= excess - from_left
    outputs, columns = (safe != whole).nonzero(as_tuple=True)
    if not len(outputs):
        return codes, None
    values = (whole[outputs, columns] - safe[outputs, columns]).float()
    starts = torch.searchsorted(outputs.contiguous(), torch.arange(len(codes)))
    taps: tuple[Tensor, ...] = ()
    if has_window or groups > 1:
        channels = codes.shape[1]
        channel = columns % channels + outputs // (len(codes) // groups) * channels
        window = whole.shape[1] // channels
        needed, columns = (channel * window + columns // channels).unique(return_inverse=True)
        taps = torch.unravel_index(needed, (channels * groups, *codes.shape[2:]))
    safe = safe.to(torch.int8).view(codes.movedim(1, -1).shape).movedim(-1, 1).contiguous()
    return safe, Remainder(starts, columns.contiguous(), values, tuple(taps))


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`. Shuffling channels is the same, and takes half the time."""
    rows, columns = matrix.shape
    if min(rows, columns) == 1:
        return matrix.reshape(columns, rows)
    size = rows * columns
    pixel = matrix.contiguous().as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.native_channel_shuffle(pixel, rows).view(columns, rows)
