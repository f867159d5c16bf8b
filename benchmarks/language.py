"""One-shot compression of a language model, by perplexity on WikiText-2, beside llmcompressor."""

import copy
import importlib.util
import math
import time

import torch
import transformers as hf

import sparsefn as sf
from benchmarks.timing import show

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH, GROUP = 32, 512, 64
TARGETS = {
    "4 bits": (None, 4),
    "3 bits": (None, 3),
    "50%": ("unstructured", None),
    "2:4": ("2:4", None),
    "2:4, 4 bits": ("2:4", 4),
}
SOLVERS = {effort: sf.solvers.refit(effort) for effort in ("fast", "default", "thorough")}
SOLVERS |= {name: getattr(sf.solvers, name)() for name in ("gptq", "sparsegpt", "wanda", "awq")}


def windows(data, split, name=SMOLLM2, shift=0):
    text = (data / "wikitext-2" / f"wiki.{split}.raw").read_text(encoding="utf-8")
    tokens = hf.AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    stride = (tokens.shape[1] - LENGTH) // WINDOWS
    return [tokens[:, at * stride + shift :][:, :LENGTH] for at in range(WINDOWS)]


@torch.no_grad()
def perplexity(model, tests):
    return math.exp(sum(float(model(ids, labels=ids).loss) for ids in tests) / len(tests))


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


def llmcompressor(model, batches, pattern, bits):
    """Its best settings: GPTQ with its least-squares observer, and SparseGPT."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    recipe = []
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
    rows = [{"input_ids": ids[0].tolist(), "attention_mask": [1] * LENGTH} for ids in batches]
    options = {"max_seq_length": LENGTH, "num_calibration_samples": len(rows)}
    oneshot(model=model, dataset=Dataset.from_list(rows), recipe=recipe, **options)


def run(data, only=None):
    """`only` holds pairs such as "4 bits/default"."""
    dense = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    batches, tests = windows(data, "valid"), windows(data, "test")
    pairs = [
        f"{target}/{method}"
        for target, (pattern, _) in TARGETS.items()
        for method in (
            "llmcompressor",
            "sparsegpt" if pattern else "gptq",
            "fast",
            "default",
            "thorough",
        )
        if method != "llmcompressor" or importlib.util.find_spec(method)
    ]
    rows = [("dense", "", perplexity(dense, tests), "")]
    for target, method in (pair.split("/") for pair in only or pairs):
        model, began = copy.deepcopy(dense), time.perf_counter()
        if method == "llmcompressor":
            llmcompressor(model, batches, *TARGETS[target])
        else:
            ours(model, batches, *TARGETS[target], SOLVERS[method])
        seconds = time.perf_counter() - began
        rows.append((target, method, perplexity(model, tests), seconds))
        print(*rows[-1], flush=True)  # the whole table takes hours
    show(SMOLLM2, ("target", "method", "perplexity", "seconds"), rows)
