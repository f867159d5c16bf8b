"""The rows of a layer, times its matrices, are its outputs."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from sparsefn.models.layer_call import decode_call
from sparsefn.oneshot import rows

PLAIN, TRANSPOSED = sf.Layout(), sf.Layout(transposed=True)


def outputs_from_rows(call, leaf, layout):
    """As `[matrices, rows, outputs]`."""
    goal = sf.solvers.Goal("w", tuple(leaf.shape), layout)
    goal = dataclasses.replace(goal, pieces=rows.pieces_of(call, goal))
    return torch.cat([x @ goal.matrices(leaf)[at].mT for at, x in rows.rows_of(call, goal)], 1)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(
    ("func", "shape", "options"),
    [
        (F.conv2d, (4, 6, 1, 1), {}),
        (F.conv2d, (4, 6, 1, 1), {"stride": 2, "padding": [1]}),
        (F.conv2d, (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        (
            F.conv2d,
            (4, 3, 3, 2),
            {"groups": 2, "stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)},
        ),
        (F.conv2d, (4, 6, 2, 4), {"padding": "same"}),
        (F.conv1d, (4, 6, 3), {"padding": "valid", "dilation": 2}),
        (F.conv3d, (4, 6, 2, 3, 1), {"padding": (1, 0, 2), "stride": 3}),
        (F.conv_transpose2d, (6, 2, 3, 2), {"groups": 2, "stride": 2, "output_padding": 1}),
    ],
)
def test_the_patches_of_a_convolution(func, shape, options, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_PATCH_ENTRIES", 1000)
    x, weight = torch.randn(3, 6, *range(7, 5 + len(shape))), torch.randn(shape)
    call, groups = decode_call(func, (x, weight), options), options.get("groups", 1)
    layout = sf.Layout(transposed=True, stack=groups) if func is F.conv_transpose2d else PLAIN
    wanted = call.run().flatten(2).unflatten(1, (groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)
    torch.testing.assert_close(outputs_from_rows(call, weight, layout), wanted)


def test_a_depthwise_kernel_takes_some_lines_of_a_large_image():
    x, weight = torch.randn(2, 3, 56, 56), torch.randn(3, 1, 3, 3)
    call = decode_call(F.conv2d, (x, weight), {"groups": 3, "padding": 1})
    wanted = call.run()[:, :, 3::7].transpose(0, 1).reshape(3, -1, 1)
    torch.testing.assert_close(outputs_from_rows(call, weight, PLAIN), wanted)


@pytest.mark.parametrize(
    ("equation", "of_input", "of_leaf", "view", "layout"),
    [
        ("bti,io->bto", (2, 3, 4), (4, 5), lambda w: w, TRANSPOSED),
        ("...i, oi -> ...o", (2, 3, 4), (5, 4), lambda w: w, PLAIN),
        ("bi,io", (2, 4), (4, 4), lambda w: w.T, PLAIN),
        ("bihw,oi->bhwo", (2, 4, 3, 4), (5, 4), lambda w: w, PLAIN),
        ("bkh,ohk->bo", (2, 3, 3), (5, 3, 3), lambda w: w, PLAIN),
        ("bi,ihk->bhk", (2, 4), (4, 6), lambda w: w.view(4, 2, 3), TRANSPOSED),
        ("bi,oi->bo", (2, 4), (9, 4), lambda w: w[3:6], PLAIN),
        ("bhi,hoi->hbo", (2, 3, 4), (15, 4), lambda w: w.view(3, 5, 4), PLAIN),
        ("bei,eio->ebo", (2, 3, 4), (3, 4, 5), lambda w: w, sf.Layout(True, 3, True)),
        ("bi,eoi->ebo", (2, 4), (3, 5, 4), lambda w: w, sf.Layout(False, 3, True)),
    ],
)
def test_the_rows_of_an_einsum(equation, of_input, of_leaf, view, layout):
    x, leaf = torch.randn(of_input), torch.randn(of_leaf)
    call = decode_call(torch.einsum, (equation, [x, view(leaf)]), {})
    found = outputs_from_rows(call._replace(offset=call.weight.storage_offset()), leaf, layout)
    torch.testing.assert_close(found.flatten(), call.run().flatten())


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(12, 12))

    def forward(self, x):
        return torch.einsum("io,bit->bot", self.w, x)


def test_a_weight_in_an_einsum_is_refitted_if_its_layout_is_right():
    model, x = Mixing(), torch.randn(12, 3) @ torch.randn(8, 3, 20)

    def pruned(layout):
        tx = sf.prune(sf.Weights({"w": layout}), 0.3)
        return sf.oneshot(tx, sf.params(model), model=model, batches=[x])[0]

    assert (sf.call(model, pruned(TRANSPOSED), {}, x)[0] - model(x)).norm() < 0.02 * model(x).norm()
    with pytest.raises(ValueError, match=r"'w' goes into einsum.*transposed=True"):
        pruned(PLAIN)
