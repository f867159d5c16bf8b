"""The default solver beside our own GPTQ and SparseGPT, on models that it was not tuned on."""

import csv
import functools
import math
import time

import torch
import transformers as hf

from benchmarks import language, pretrained
from benchmarks.static import shipped
from benchmarks.timing import show

PEOPLE_AND_THINGS = {"skimage.data": "astronaut.png coffee.png motorcycle_left.png"}
ANIMALS_AND_PLACES = {
    "skimage.data": "chelsea.png rocket.jpg camera.png",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}


def perplexity_task(model, batches, tests, labels):
    def score(forward):
        pairs = ((forward(batch)[0], labels(batch)[0]) for batch in tests)
        losses = [
            torch.nn.functional.cross_entropy(logits[: len(ids)], ids) for logits, ids in pairs
        ]
        return math.exp(sum(losses) / len(losses))

    return pretrained.Task(model, batches, score)


def causal(data, name):
    """Perplexity on WikiText and on code."""
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = [{"input_ids": ids} for ids in language.windows(data, "valid", name)]
    tasks = [
        perplexity_task(model, batches, [{"input_ids": ids} for ids in text], following)
        for text in language.scored_texts(data, name).values()
    ]
    return pretrained.Task(
        model, batches, lambda forward: ", ".join(f"{task.score(forward):.2f}" for task in tasks)
    )


def following(batch):
    return batch["input_ids"][:, 1:]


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


def reviews_to_encyclopedia(data):
    """DistilBERT, calibrated on film reviews, and tested on others and on sentences of WikiText."""
    model, batches, _ = pretrained.sst2(data)
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    with (data / "sst-2" / "dev.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        reviews = [row["sentence"] for row in rows]
    text = (data / "wikitext-2" / "wiki.valid.raw").read_text(encoding="utf-8")
    lines = [line for line in text.split(" . ") if 60 < len(line) < 160 and "\n" not in line]

    def batched(texts):
        texts = sorted(texts[:: len(texts) // 256][:256], key=len)
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return [tokenizer(texts[at : at + 32], **options) for at in range(0, len(texts), 32)]

    return model, batches, (batched(reviews), batched(lines)), "3 bits"


def photographs_to_others(name="microsoft/resnet-50"):
    """ResNet-50, calibrated on crops of three photographs, and tested on those and on five others."""
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    config = hf.image_processing_base.ImageProcessingMixin.get_image_processor_dict(name)[0]
    mean, deviation = (torch.tensor(config[k])[:, None, None] for k in ("image_mean", "image_std"))

    def batched(*crops):
        return [{"pixel_values": (x - mean) / deviation} for x in pretrained.crops(*crops).split(8)]

    tests = batched(PEOPLE_AND_THINGS, 10, 0), batched(ANIMALS_AND_PLACES, 10, 0)
    return model, batched(PEOPLE_AND_THINGS, 11, 1), tests, "4 bits"


def shift(data, only=None):
    """KL divergence and top-class agreement with the float model, in the domain and outside it.

    `only` holds pairs such as "ResNet-50/default", or "DistilBERT/default/50%" for another target.
    """
    tasks = {
        "DistilBERT": lambda: reviews_to_encyclopedia(data),
        "ResNet-50": photographs_to_others,
    }
    tasks, rows = {name: functools.cache(task) for name, task in tasks.items()}, []
    for pair in only or [f"{name}/{method}" for name in tasks for method in ("gptq", "default")]:
        name, method, *named = pair.split("/")
        model, batches, tests, target = tasks[name]()
        target, began = named[0] if named else target, time.process_time()
        tx = language.chain(model, *language.TARGETS[target])
        small = shipped(tx, model, batches, solver=language.SOLVERS[method])
        seconds, cells = time.process_time() - began, []
        forwards = pretrained.forward_of(model), pretrained.forward_of(model, small)
        for test in tests:
            wanted, found = (torch.cat([*map(forward, test)]) for forward in forwards)
            agreement = 100 * float((wanted.argmax(1) == found.argmax(1)).float().mean())
            cells += [f"{language.mean_kl(wanted, found):.4f}", agreement]
        rows.append((name, target, method, *cells, seconds))
        print(*rows[-1], flush=True)
    scores = "KL, same", "agreement, same", "KL, shifted", "agreement, shifted"
    show("A shift of domain", ("model", "target", "solver", *scores, "CPU seconds"), rows)
