"""Pretrained classifiers, each with calibration batches and a score for `forward(**batch) -> logits`."""

import csv
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import nn

import sparsefn as sf
from benchmarks.low_bits import RATE, STEPS
from examples import fashion_mnist

PHOTOGRAPHS = {
    "skimage.data": "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg camera.png",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
OTHER_PHOTOGRAPHS = {"skimage.data": "brick.png coins.png grass.png hubble_deep_field.jpg"}


class Task(NamedTuple):
    model: nn.Module
    batches: list
    score: Callable


def forward_of(model, small=None):
    def logits(params, batch):
        out = sf.call(model, params, {}, **batch)[0]
        return getattr(out, "logits", out)

    return torch.no_grad()(sf.apply(logits, sf.params(model) if small is None else small))


def sst2(data):
    """Accuracy on the validation set. Calibration takes 256 training sentences, padded."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def read(split):
        with (data / "sst-2" / f"{split}.tsv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def batched(rows):
        texts = [row["sentence"] for row in rows]
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return [tokenizer(texts[at : at + 32], **options) for at in range(0, len(texts), 32)]

    rows = sorted(read("dev"), key=lambda row: len(row["sentence"]))
    labels = torch.tensor([int(row["label"]) for row in rows])

    def score(forward):
        guesses = torch.cat([forward(batch).argmax(1) for batch in batched(rows)])
        return 100 * float((guesses == labels).float().mean())

    training = read("train")
    chosen = [training[at] for at in np.random.default_rng(0).permutation(len(training))[:256]]
    return Task(hf.AutoModelForSequenceClassification.from_pretrained(name), batched(chosen), score)


def crops(photographs, each, seed):
    """Random square crops of photographs that ship with scikit-image and scikit-learn."""
    from PIL import Image

    random, found = np.random.default_rng(seed), []
    for package, names in photographs.items():
        for name in names.split():
            image = Image.open(files(package) / name).convert("RGB")
            for _ in range(each):
                side = int(min(image.size) * random.uniform(0.55, 1))
                left, top = (int(random.integers(size - side + 1)) for size in image.size)
                crop = image.resize((224, 224), box=(left, top, left + side, top + side))
                found.append(torch.tensor(np.array(crop)).permute(2, 0, 1) / 255)
    return torch.stack(found)[random.permutation(len(found))]


def imagenet(name="microsoft/resnet-50"):
    """Agreement with the float model's top class, on 256 crops. Calibration takes 48 others."""
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    config = hf.image_processing_base.ImageProcessingMixin.get_image_processor_dict(name)[0]
    mean, deviation = (torch.tensor(config[k])[:, None, None] for k in ("image_mean", "image_std"))

    def batched(images):
        return [{"pixel_values": (part - mean) / deviation} for part in images.split(8)]

    tests, reference = batched(crops(PHOTOGRAPHS, 32, 0)), []

    def score(forward):
        guesses = torch.cat([forward(batch).argmax(1) for batch in tests])
        if not reference:
            reference.append(guesses)  # the float model is scored first
        return 100 * float((guesses == reference[0]).float().mean())

    calibration = torch.cat([crops(PHOTOGRAPHS, 4, 1), crops(OTHER_PHOTOGRAPHS, 4, 1)])
    return Task(model, batched(calibration), score)


def fashion():
    """Accuracy on the test set, of the example's network trained in float."""
    torch.manual_seed(0)
    model, (images, labels) = (
        fashion_mnist.network(),
        fashion_mnist.read(fashion_mnist.DATA, "train"),
    )
    checkpoint = Path(tempfile.gettempdir(), "sparsefn-fashion-float.safetensors")
    tx = sf.adamw(RATE, weight_decay=0.05)
    sf.load_into(model, fashion_mnist.train(model, tx, images, labels, STEPS, checkpoint))
    tests = fashion_mnist.read(fashion_mnist.DATA, "t10k")
    return Task(
        model.eval(),
        [{"input": part} for part in images[:512].split(128)],
        lambda forward: 100 * fashion_mnist.accuracy(lambda x: forward({"input": x}), *tests),
    )
