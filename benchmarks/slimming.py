"""Smaller dense models: what a recovered int8 DistilBERT and a shallower SmolLM2 lose, and their speed.

With one thread, times are CPU time. Recoveries count steps, so that they do not depend on the machine.
"""

import argparse
import contextlib
import csv
import functools
import inspect
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import sparsefn as sf
from benchmarks import pretrained
from benchmarks.inference import NEAREST, in_runtime, in_torch
from benchmarks.int8_speed import CLOCK
from benchmarks.static import INT8, UINT8, shipped
from benchmarks.timing import interleaved, show
from sparsefn.cli.main import main

REMOVED = {"layers": 2, "width": 0.5}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sentences(model, data, count):
    """Batches of SST-2's longer training phrases, as the validation set has whole sentences."""
    with (data / "sst-2" / "train.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        texts = [row["sentence"] for row in rows if len(row["sentence"].split()) >= 10]
    texts = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))[:count]]
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(texts[at : at + 32], **options)) for at in range(0, count, 32)]


def int8(model, batches, **options):
    tx = sf.quantize(sf.weights(model), INT8, activations=UINT8)
    return shipped(tx, model, batches, **options)


@torch.no_grad()
def latencies(title, runs, batch, scores=None):
    """For the longest sentence of `batch` alone, and for all of it."""
    longest = int(batch["attention_mask"].sum(1).argmax())
    inputs = [{key: x[longest, None] for key, x in batch.items()}, dict(batch)]
    times = [
        interleaved(title, {n: functools.partial(run, x) for n, run in runs.items()}, 3, CLOCK)
        for x in inputs
    ]
    rows = [
        (
            name,
            *(x for ms in times for x in (ms[name], ms["float"] / ms[name])),
            (scores or {}).get(name, ""),
        )
        for name in runs
    ]
    shapes = ("ms, {} by {}".format(*x["input_ids"].shape) for x in inputs)
    show(title, ("", *(x for shape in shapes for x in (shape, "x float")), "accuracy"), rows)


def distilbert(data):
    model, batches, score = pretrained.sst2(data)
    calibration, began = sentences(model, data, 512), CLOCK()
    cut = sf.slim(model, calibration, multiple=32, **REMOVED)
    print(f"Removed {[*cut.table][: REMOVED['layers']]} and more in {CLOCK() - began:.0f} s")
    recover_and_round(cut.model, model, data, batches[5], score)


def recover_and_round(narrow, model, data, timed_batch, score):
    """Scores and times a smaller DistilBERT as it is, after a recovery, and then in int8."""
    training, began = sentences(model, data, 16384), CLOCK()
    recovered = sf.recover(narrow, model, training, seconds=None, steps=300)
    print(f"KL {recovered.before:.4f} to {recovered.after:.4f} in {CLOCK() - began:.0f} s")
    smaller, small = recovered.model, int8(recovered.model, training[:8])
    sf.export.onnx(smaller, small, training[0], "small.onnx")
    runs = {
        "float": in_torch(model),
        "smaller": in_torch(narrow),
        "smaller, recovered": in_torch(smaller),
        "the same in int8, sf.export.module": in_torch(sf.export.module(smaller, small)),
        "the same in int8, sf.export.onnx": in_runtime("small.onnx"),
    }
    with torch.no_grad():
        scores = {name: score(run) for name, run in runs.items()}
    latencies("DistilBERT on SST-2", runs, timed_batch, scores)


def sparse(data):
    """No training is needed to time a kernel, so the masks are by magnitude."""
    model, batches, _ = pretrained.sst2(data)
    layers, calibration = sf.weights(model, include="*.transformer.*"), [dict(batches[0])]
    prune, rounding = sf.prune(layers, 0.9), sf.quantize(layers, INT8, activations=UINT8)
    runs = {"float": in_torch(model)}
    for name, tx in {
        "int8": rounding,
        "90%": prune,
        "90%, int8": sf.chain(prune, rounding),
    }.items():
        fast = sf.export.module(model, shipped(tx, model, calibration, solver=NEAREST))
        kernels = sorted(set(sf.export.kernels(fast).column("kernel").values()))
        runs[f"{name} ({', '.join(kernels)})"] = in_torch(fast)
    latencies("DistilBERT through sf.export.module", runs, batches[5])


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(out.getvalue())


def smollm2(data):
    """It is calibrated on WikiText-2's validation text, and tested on its test text and on code."""
    text, sizes = data / "wikitext-2", ("--samples", 8, "--length", 256)
    Path("code.txt").write_text(inspect.getsource(argparse), "utf-8")
    given, began = ("--data", text / "wiki.valid.raw", *sizes), CLOCK()
    facts = command("compress", SMOLLM2, "--layers", 4, *given, "--out", "narrow")["summary"]
    print(f"Removed {[*facts['removed']]} in {CLOCK() - began:.0f} s")
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    dense, narrow = map(hf.AutoModelForCausalLM.from_pretrained, (SMOLLM2, "narrow"))
    plain, began = sf.drop_layers(dense, [*facts["removed"]]), CLOCK()
    recovered = sf.recover(narrow, dense, seconds=None, steps=14, tokenizer=tokenizer)
    print(f"KL {recovered.before:.3f} to {recovered.after:.3f} in {CLOCK() - began:.0f} s")
    plain.save_pretrained("plain")
    recovered.model.save_pretrained("recovered")
    tests, rows = ("--data", text / "wiki.test.raw", "--data", "code.txt", *sizes), []
    for folder in ("plain", "narrow", "recovered"):
        found = command("evaluate", SMOLLM2, folder, *tests)["rows"].values()
        rows += (
            [] if rows else [("dense", *(x for r in found for x in (r["dense_perplexity"], "")))]
        )
        rows.append((folder, *(x for r in found for x in (r["perplexity"], f"{r['kl']:.3f}"))))
    show("SmolLM2 without 4 layers", ("", "WikiText-2", "KL", "code", "KL"), rows)


def run(data, only=None):
    for part in (distilbert, sparse, smollm2):
        if not only or part.__name__ in only:
            part(data)
