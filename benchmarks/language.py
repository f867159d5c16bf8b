"""One-shot compression of a language model, by KL divergence on two kinds of text, beside its peers.

Every method is calibrated on WikiText, and scored on WikiText and on Python source.
"""

import argparse
import copy
import dataclasses
import importlib.util
import inspect
import math
import time
from functools import partial

import torch
import transformers as hf

import sparsefn as sf
from benchmarks.timing import show

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH, GROUP = 32, 512, 64
TARGETS = {
    "4 bits": (None, 4),
    "3 bits": (None, 3),
    "2 bits": (None, 2),
    "2:4": ("2:4", None),
    "50%": ("unstructured", None),
    "2:4, 4 bits": ("2:4", 4),
}
SOLVERS = {effort: sf.solvers.refit(effort) for effort in ("fast", "default", "thorough")}
SOLVERS |= {name: getattr(sf.solvers, name)() for name in ("gptq", "sparsegpt", "wanda", "awq")}
SOLVERS["batches alone"] = dataclasses.replace(sf.solvers.refit(), generates=0)


def tokens_of(text, name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return tokenizer(text, return_tensors="pt", verbose=False).input_ids


def windows(data, split, name=SMOLLM2):
    text = (data / "wikitext-2" / f"wiki.{split}.raw").read_text(encoding="utf-8")
    tokens = tokens_of(text, name)
    stride = (tokens.shape[1] - LENGTH) // WINDOWS
    return [tokens[:, at * stride :][:, :LENGTH] for at in range(WINDOWS)]


def scored_texts(data, name=SMOLLM2):
    """Every third test window of WikiText, and five windows of `argparse.py` from line 150."""
    code = tokens_of("".join(inspect.getsourcelines(argparse)[0][149:]), name)
    return {"WikiText": windows(data, "test", name)[::3], "code": code.split(LENGTH, 1)[:5]}


@torch.no_grad()
def perplexity(model, tests):
    return math.exp(sum(float(model(ids, labels=ids).loss) for ids in tests) / len(tests))


def mean_kl(wanted, found):
    """From the distributions of the first logits to those of the second, in nats."""
    p, q = (logits.float().log_softmax(-1) for logits in (wanted, found))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def divergence(dense, model, tests):
    return sum(mean_kl(dense(ids).logits, model(ids).logits) for ids in tests) / len(tests)


def chain(model, pattern, bits):
    weights, links = sf.weights(model), []
    if pattern:
        unit = sf.patterns.n_of_m(2, 4) if pattern == "2:4" else sf.patterns.unstructured()
        links.append(sf.prune(weights, 0.5, pattern=unit))
    if bits:
        links.append(sf.quantize(weights, sf.formats.integer(bits, group=GROUP)))
    return sf.chain(*links)


def ours(model, batches, pattern, bits, solver):
    tx = chain(model, pattern, bits)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=solver)
    sf.load_into(model, sf.finalize(tx, *result))


def llmcompressor(model, batches, pattern, bits, distills=False):
    """GPTQ with its least-squares observer, and SparseGPT. Its distillation has its own defaults."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    recipe, options = [], {"max_seq_length": LENGTH, "num_calibration_samples": len(batches)}
    if pattern:
        from llmcompressor.modifiers.pruning import SparseGPTModifier  # 0.14 is the last with it

        structure = "2:4" if pattern == "2:4" else "0:0"
        recipe.append(
            SparseGPTModifier(sparsity=0.5, mask_structure=structure, ignore=["re:.*lm_head"])
        )
    if bits:
        weights = {"num_bits": bits, "strategy": "group", "group_size": GROUP, "observer": "mse"}
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        recipe.append(GPTQModifier(config_groups=groups, ignore=["lm_head"]))
    if distills:
        from llmcompressor.modifiers.qad import QADModifier  # 0.15 is the first with it

        recipe.append(QADModifier())
        options["pipeline"] = "sequential"
    rows = [{"input_ids": ids[0].tolist(), "attention_mask": [1] * LENGTH} for ids in batches]
    oneshot(model=model, dataset=Dataset.from_list(rows), recipe=recipe, **options)


def autoround(model, batches, pattern, bits, iters, batch_size=8):
    """Its default takes 200 iterations and its best 1,000. Both get the same windows as the others."""
    from auto_round import AutoRound

    if pattern:
        raise ValueError("AutoRound does not prune")
    AutoRound(
        model,
        hf.AutoTokenizer.from_pretrained(model.name_or_path),
        scheme=f"W{bits}A16",
        group_size=GROUP,
        dataset=list(batches),
        iters=iters,
        batch_size=batch_size,
        nsamples=len(batches),
        seqlen=LENGTH,
        device_map="cpu",
        low_cpu_mem_usage=False,
    ).quantize()
    model.float()


METHODS = {name: partial(ours, solver=solver) for name, solver in SOLVERS.items()} | {
    "no data": lambda model, batches, *target: ours(model, None, *target, None),
    "llmcompressor": llmcompressor,
    "llmcompressor distilled": partial(llmcompressor, distills=True),
    "autoround": partial(autoround, iters=200),
    "autoround small batches": partial(autoround, iters=200, batch_size=2),
    "autoround best": partial(autoround, iters=1000),
}
PEERS = {
    "llmcompressor": ("llmcompressor", "llmcompressor distilled"),
    "auto_round": ("autoround", "autoround best"),
}


def usual_pairs():
    """Our efforts at four targets, and the peers that are installed at those that only round."""
    peers = [
        one for package, some in PEERS.items() if importlib.util.find_spec(package) for one in some
    ]
    return [
        f"{target}/{method}"
        for target, (pattern, _) in list(TARGETS.items())[:4]
        for method in (
            *(["sparsegpt"] if pattern else [*peers, "gptq"]),
            *("fast", "default", "thorough", "no data"),
        )
    ]


def run(data, only=None, name=None):
    """`only` holds pairs such as "4 bits/default" and "3 bits/autoround best"."""
    name = name or SMOLLM2
    pairs = [pair.split("/") for pair in only or usual_pairs()]
    work = [(target, method, TARGETS[target], METHODS[method]) for target, method in pairs]
    dense = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches, tests, rows = windows(data, "valid", name), scored_texts(data, name), []
    for target, method, goal, compress in work:
        model, began = copy.deepcopy(dense), (time.process_time(), time.perf_counter())
        compress(model, batches, *goal)
        seconds = time.process_time() - began[0], time.perf_counter() - began[1]
        scores = (f"{divergence(dense, model.eval(), text):.4f}" for text in tests.values())
        rows.append((target, method, *scores, *seconds))
        print(*rows[-1], flush=True)  # the whole table takes hours
    columns = "target", "method", *(f"KL, {kind}" for kind in tests), "CPU seconds", "wall seconds"
    show(name, columns, rows)
