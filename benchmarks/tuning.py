"""`sf.tune`: DistilBERT within a point beside Neural Compressor's tuning, and SmolLM2 beside one choice."""

import copy
import csv
import io
import math
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf

import sparsefn as sf
from benchmarks import language, pretrained
from benchmarks.timing import show

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def halves(data):
    """Accuracy of `forward` on the even rows of the validation set, and on the odd ones."""
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILBERT)
    with (data / "sst-2/dev.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def scorer(rows):
        rows = sorted(rows, key=lambda row: len(row["sentence"]))
        texts, labels = (
            [row["sentence"] for row in rows],
            torch.tensor([int(row["label"]) for row in rows]),
        )
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        batches = [tokenizer(texts[at : at + 32], **options) for at in range(0, len(texts), 32)]

        @torch.no_grad()
        def accuracy(forward):
            return float(
                (torch.cat([forward(**b).logits.argmax(1) for b in batches]) == labels)
                .float()
                .mean()
            )

        return accuracy

    return scorer(rows[::2]), scorer(rows[1::2])


def neural_compressor(data):
    """Its accuracy-driven post-training quantization, which takes the first choice that passes."""
    from neural_compressor import PostTrainingQuantConfig, quantization
    from neural_compressor.config import AccuracyCriterion

    model, (tuned_on, other) = pretrained.sst2(data).model.eval(), halves(data)
    config = PostTrainingQuantConfig(
        approach="dynamic",
        accuracy_criterion=AccuracyCriterion(criterion="absolute", tolerable_loss=0.01),
    )
    small = quantization.fit(copy.deepcopy(model), config, eval_func=tuned_on).model
    torch.save(small.state_dict(), file := io.BytesIO())
    show(
        "Neural Compressor",
        ("bytes", "tuning half", "other half"),
        [(f"{file.tell():,}", 100 * tuned_on(small), 100 * other(small))],
    )


def distilbert(data):
    (model, batches, _), (tuned_on, other) = pretrained.sst2(data), halves(data)
    began = time.perf_counter()
    result = sf.tune(model.eval(), tuned_on, batches=batches, max_drop=0.01)
    print(result.trials, f"{time.perf_counter() - began:.0f} s", sep="\n")
    shipped = sf.apply(lambda params, **batch: sf.call(model, params, {}, **batch)[0], result.small)
    print(f"on the other half: {other(shipped):.4f}, against {other(model):.4f} in float")
    sf.report(model, result, batches=batches[:2], title="DistilBERT on SST-2").save(
        Path(tempfile.gettempdir(), "distilbert.html")
    )


def smollm(data, budget):
    model = hf.AutoModelForCausalLM.from_pretrained(language.SMOLLM2, dtype=torch.float32)
    batches, texts = language.windows(data, "valid"), language.scored_texts(data)
    weights = sf.weights(model)
    limit, tx = {
        "max_bits": (3.5, sf.quantize(weights, sf.formats.integer(3, group=64))),
        "min_sparsity": (0.6, sf.prune(weights, 0.6)),
    }[budget]

    def evaluate(forward):  # under these budgets there is one trial, which this does not steer
        return -math.exp(forward(batches[0], labels=batches[0]).loss)

    makers = {
        "tuned": lambda: (
            sf.tune(model, evaluate, batches=batches, where=weights, **{budget: limit}).small
        ),
        "uniform": lambda: sf.finalize(
            tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches)
        ),
    }
    for name, make in makers.items():
        began, loaded = time.process_time(), copy.deepcopy(model)
        small, seconds = make(), time.process_time() - began
        sf.load_into(loaded, small)
        size = sum(sf.analysis.layers(model, small).column("bytes")[key] for key in weights)
        found = (f"{x} {language.divergence(model, loaded, texts[x]):.3f}" for x in texts)
        print(budget, name, f"{size:,} bytes, KL", *found, f"{seconds:.0f} s", flush=True)


def run(data, only=None):
    for name in only or ("distilbert", "max_bits", "min_sparsity"):
        if name in ("distilbert", "neural_compressor"):
            globals()[name](data)
        else:
            smollm(data, name)
