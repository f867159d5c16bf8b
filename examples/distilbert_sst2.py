"""DistilBERT on SST-2, with its encoder at 80% sparsity and int8.

The data (Socher et al., 2013) is GLUE's SST-2 folder, which holds train.tsv and dev.tsv.
"""

import argparse
import csv
from pathlib import Path

import torch
from rich.progress import track
from torch.func import functional_call
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparsefn as sf

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--out", type=Path, default=Path("distilbert-sst2.safetensors"))
args = parser.parse_args()


def read(name):
    with (args.data / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def encode(rows):
    tokens = tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([int(row["label"]) for row in rows])
    return tokens["input_ids"], tokens["attention_mask"], labels


def loss_fn(params, ids, mask, labels):
    logits = functional_call(model, params, (ids, mask)).logits
    return torch.nn.functional.cross_entropy(logits, labels)


@torch.no_grad()
def accuracy():
    model.eval()
    batches = (encode(dev[at : at + 64]) for at in range(0, len(dev), 64))
    return sum((model(ids, mask).logits.argmax(1) == y).sum() for ids, mask, y in batches) / len(
        dev
    )


training, dev = read("train.tsv"), read("dev.tsv")
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)
params = sf.params(model)
print(f"dense: {accuracy():.2%} accurate, {sum(p.nbytes for p in params.values()):,} bytes")

weights = sf.weights(model, include="distilbert.transformer.*")
trainable = "re:(?!distilbert.embeddings)"
tx = sf.chain(
    sf.clip_by_global_norm(1.0),
    sf.adamw(sf.schedules.warmup(sf.schedules.linear(1e-4, 0.0, args.steps), args.steps // 20)),
    sf.prune(weights, 0.8, end=args.steps * 6 // 10, every=10),
    sf.quantize(weights, sf.formats.integer(8)),
)
state = tx.init(params, trainable=trainable)
step = sf.make_step(loss_fn, tx, donate=True, trainable=trainable)

torch.manual_seed(0)
model.train()
for _ in track(range(args.steps), "training"):
    rows = [training[at] for at in torch.randint(len(training), (32,))]
    params, state, loss = step(params, state, *encode(rows))

sf.save(args.out, sf.finalize(tx, params, state, buffers=sf.buffers(model)))
sf.load_into(model, sf.load(args.out))
print(
    f"compressed: {accuracy():.2%} accurate, {args.out.stat().st_size:,} bytes, "
    f"{sf.sparsity(params, weights):.1%} sparse, on the path {step.path!r}"
)
