"""Choosing and applying a mask on 16M weights."""

import torch

import sparsefn as sf
from benchmarks.timing import interleaved, show

SIDE = 4096


def by_kthvalue(weight):
    scores = weight.abs()
    mask = scores > scores.flatten().kthvalue(round(0.9 * weight.numel())).values
    return weight * mask, mask


def by_topk(weight):
    fours = weight.abs().view(-1, 4)
    best = fours.topk(2, sorted=False).indices
    mask = torch.zeros_like(fours, dtype=torch.bool).scatter_(1, best, True).view_as(weight)
    return weight * mask, mask


def run():
    torch.manual_seed(0)
    index = torch.arange(SIDE * SIDE).view(SIDE, SIDE)
    normal = torch.randn(SIDE, SIDE)
    inputs = {
        "normal": normal,
        "sorted": (index + 1).float(),
        "constant": torch.ones(SIDE, SIDE),
        "periodic": (index % 64 + 1).float(),
        "bfloat16": normal.bfloat16(),
        "1M weights": normal[:1024, :1024].clone(),
    }
    jobs = {
        "90%": (0.9, sf.patterns.unstructured(), by_kthvalue),
        "2:4": (0.5, sf.patterns.n_of_m(2, 4), by_topk),
    }
    rows = []
    for job, (sparsity, pattern, peer) in jobs.items():
        tx = sf.prune("w", sparsity, pattern=pattern)
        for kind, weight in inputs.items():
            ms = interleaved(
                f"{job} {kind}",
                {
                    "ours": lambda tx=tx, w=weight: sf.oneshot(tx, {"w": w}),
                    "peer": lambda peer=peer, w=weight: peer(w),
                },
                rounds=5,
            )
            mask = sf.oneshot(tx, {"w": weight})[1]["prune"]["mask"]["w"]
            exact = int((~mask).sum()) == round(sparsity * weight.numel())
            rows.append((job, kind, ms["ours"], ms["peer"], ms["peer"] / ms["ours"], str(exact)))
    columns = ("mask", "weights", "sf.oneshot, ms", "kthvalue or topk, ms", "ratio", "exact")
    show("selection", columns, rows)
