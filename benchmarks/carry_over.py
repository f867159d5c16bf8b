"""The default solver beside our own GPTQ and SparseGPT, on models that it was not tuned on."""

import math
import time

import torch
import transformers as hf

from benchmarks import language, pretrained
from benchmarks.static import shipped
from benchmarks.timing import show


def perplexity_task(model, batches, tests, labels):
    def score(forward):
        pairs = ((forward(batch)[0], labels(batch)[0]) for batch in tests)
        losses = [
            torch.nn.functional.cross_entropy(logits[: len(ids)], ids) for logits, ids in pairs
        ]
        return math.exp(sum(losses) / len(losses))

    return pretrained.Task(model, batches, score)


def causal(data, name):
    """Perplexity on every second test window."""
    valid, test = (
        [{"input_ids": ids} for ids in language.windows(data, split, name)]
        for split in ("valid", "test")
    )
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return perplexity_task(model, valid, test[::2], lambda batch: batch["input_ids"][:, 1:])


def t5(data, name="google-t5/t5-small"):
    """Perplexity of the float model's own German translations of WikiText lines."""
    model, tokenizer = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(name),
        hf.AutoTokenizer.from_pretrained(name),
    )

    def translated(split, count):
        text = (data / "wikitext-2" / f"wiki.{split}.raw").read_text(encoding="utf-8")
        lines = [line for line in text.split(" . ") if 80 < len(line) < 160 and "\n" not in line]
        prompts = [
            f"translate English to German: {line}."
            for line in lines[:: len(lines) // count][:count]
        ]
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        out = model.generate(**given, max_new_tokens=48, num_beams=1)
        real = torch.cat([torch.ones_like(out[:, :1]), out[:, 1:] != 0], 1)
        return {**given, "decoder_input_ids": out, "decoder_attention_mask": real}

    whole = translated("test", 64)
    tests = [
        {
            key: whole[key][
                row, None, : whole[key.replace("input_ids", "attention_mask")][row].sum()
            ]
            for key in ("input_ids", "decoder_input_ids")
        }
        for row in range(64)
    ]
    return perplexity_task(
        model, [translated("valid", 192)], tests, lambda batch: batch["decoder_input_ids"][:, 1:]
    )


def run(data, only=None):
    tasks = {
        "GPT-2": lambda: causal(data, "openai-community/gpt2"),
        "DistilBERT": lambda: pretrained.sst2(data),
        "T5": lambda: t5(data),
        "ResNet-50": pretrained.imagenet,
    }
    for name in only or tasks:
        model, batches, score = tasks[name]() if name in tasks else causal(data, name)
        rows = [("dense", "", score(pretrained.forward_of(model)), "")]
        bits = (
            "3 bits" if name == "DistilBERT" else "4 bits"
        )  # at 4 bits it loses nothing either way
        for target, paper in ((bits, "gptq"), ("50%", "sparsegpt")):
            for method in (paper, "default"):
                tx, began = language.chain(model, *language.TARGETS[target]), time.perf_counter()
                small = shipped(tx, model, batches, solver=language.SOLVERS[method])
                seconds = time.perf_counter() - began
                rows.append((target, method, score(pretrained.forward_of(model, small)), seconds))
        show(name, ("target", "solver", "score", "seconds"), rows)
