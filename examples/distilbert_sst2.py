"""DistilBERT on SST-2 with a sparse, int8 encoder, by plain gradual pruning or the best chain.

The data (Socher et al., 2013) is GLUE's SST-2 folder, which holds train.tsv and dev.tsv.
"""

import argparse
import csv
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import track
from torch.func import functional_call
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparsefn as sf

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--method", choices=["best", "plain"], default="best")
parser.add_argument("--sparsity", type=float, default=0.8)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--rate", type=float, default=2e-4)
parser.add_argument("--bfloat16", action="store_true", help="faster on processors that have it")
parser.add_argument("--out", type=Path, default=Path("distilbert-sst2.safetensors"))
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()  # no dropout
teacher = sf.params(model)


def read(name):
    with (args.data / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def batches(rows):
    """Batches of 32 sentences of like length, which need little padding."""
    rows = sorted(rows, key=lambda row: len(row["sentence"].split()))
    for at in range(0, len(rows), 32):
        some = rows[at : at + 32]
        tokens = tokenizer([row["sentence"] for row in some], padding=True, return_tensors="pt")
        yield tokens.input_ids, tokens.attention_mask, torch.tensor([int(r["label"]) for r in some])


def run(params, ids, mask):
    return functional_call(model, params, (ids, mask), {"output_hidden_states": True})


def plain_loss(params, ids, mask, labels):
    return F.cross_entropy(run(params, ids, mask).logits, labels)


def distilled_loss(params, ids, mask, labels):
    with torch.no_grad():
        dense = run(teacher, ids, mask)
    sparse = run(params, ids, mask)
    layers = sf.losses.layer_distillation(
        sparse.hidden_states[1:], dense.hidden_states[1:], mask=mask
    )
    return sf.losses.distillation(sparse.logits, dense.logits, temperature=2.0) + 8 * layers


@torch.no_grad()
def report(name, size):
    scores = [
        sum((model(ids, mask).logits.argmax(1) == y).sum() for ids, mask, y in batches(rows))
        / len(rows)
        for rows in (dev, held_out)
    ]
    sparsity = sf.sparsity(sf.params(model), weights)
    print(
        f"{name}: {scores[0]:.2%} on dev, {scores[1]:.2%} held out, {sparsity:.1%} sparse, {size:,} bytes"
    )


dev, rows = read("dev.tsv"), read("train.tsv")
rows = [rows[at] for at in torch.randperm(len(rows))]
held_out, training = rows[:2000], list(batches(rows[2000:]))  # choose settings on the first
weights = sf.weights(model, include="distilbert.transformer.*")
report("dense", sum(leaf.nbytes for leaf in teacher.values()))

best = {"score": sf.scores.fisher(), "budget": sf.budgets.global_threshold(), "initial": 0.5}
ramp = {"start": args.steps // 40, "end": args.steps * 6 // 10, "every": max(1, args.steps // 60)}
tx = sf.chain(
    sf.clip_by_global_norm(1.0),
    sf.adamw(
        sf.schedules.warmup(sf.schedules.linear(args.rate, 0.0, args.steps), args.steps // 40)
    ),
    sf.prune(weights, args.sparsity, **ramp, **(best if args.method == "best" else {})),
    sf.quantize(weights, sf.formats.integer(8)),
)
trainable = "re:(?!distilbert.embeddings)"
params = sf.params(model)
state = tx.init(params, trainable=trainable)
step = sf.make_step(
    distilled_loss if args.method == "best" else plain_loss,
    tx,
    donate=True,
    trainable=trainable,
    autocast=torch.bfloat16 if args.bfloat16 else None,
)
for at in track(torch.randperm(max(args.steps, len(training)))[: args.steps], "training"):
    params, state, loss = step(params, state, *training[at % len(training)])

sf.save(args.out, sf.finalize(tx, params, state, buffers=sf.buffers(model)))
sf.load_into(model, sf.load(args.out))
report(f"compressed (on the path {step.path!r})", args.out.stat().st_size)
