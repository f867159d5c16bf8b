"""A residual CNN with BatchNorm on Fashion-MNIST at 90% sparsity and int8, beside a dense one.

Stop it at any time and run it again: it goes on from its last checkpoint, to the same result.
The data (Xiao, Rasul and Vollgraf, 2017) is the four .gz files of Debian's dataset-fashion-mnist
package, or of github.com/zalandoresearch/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

import sparsefn as sf

BATCH = 128
DATA = Path("/usr/share/datasets/fashion-mnist")


def conv(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(conv(width, width), conv(width, width))

    def forward(self, x):
        return x + self.body(x)


def network():
    return nn.Sequential(
        conv(1, 16),
        conv(16, 32, stride=2),
        Residual(32),
        conv(32, 96, stride=2),
        Residual(96),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(96, 10),
    )


def read(folder, split):
    def payload(name, header):
        data = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images = payload("images-idx3", 16).view(-1, 1, 28, 28)
    return images / 127.5 - 1, payload("labels-idx1", 8).long()


def train(model, tx, images, labels, steps, checkpoint):
    def loss_fn(params, buffers, x, y):
        logits, buffers = sf.call(model, params, buffers, x)
        return nn.functional.cross_entropy(logits, y, label_smoothing=0.1), buffers

    params, buffers = sf.params(model), sf.buffers(model)
    run = (0, params, tx.init(params), buffers, torch.get_rng_state())
    if checkpoint.exists():
        run = sf.load(checkpoint, like=run)
        print(f"resuming {checkpoint} after step {run[0]}")
    first, params, state, buffers, generator = run
    torch.set_rng_state(generator)

    step = sf.make_step(loss_fn, tx, has_aux=True, donate=True)
    for done in track(range(first + 1, steps + 1), checkpoint.stem):
        rows = torch.randint(len(images), (BATCH,))
        params, state, (_, buffers) = step(params, state, buffers, images[rows], labels[rows])
        if done % 100 == 0 or done == steps:
            sf.save(checkpoint, (done, params, state, buffers, torch.get_rng_state()))
    return sf.finalize(tx, params, state, buffers=buffers)


@torch.no_grad()
def accuracy(predict, images, labels):
    guesses = torch.cat([predict(part).argmax(1) for part in images.split(500)])
    return float((guesses == labels).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, default=Path("fashion-run"))
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    training, (images, labels) = read(args.data, "train"), read(args.data, "t10k")

    for name in ("dense", "compressed"):
        torch.manual_seed(0)
        model = network()
        weights = sf.weights(model)
        rate = sf.schedules.warmup(sf.schedules.cosine(1e-2, args.steps), args.steps // 30)
        tx = sf.adamw(rate, weight_decay=0.05)
        if name == "compressed":
            ramp = {"start": args.steps // 10, "end": args.steps * 2 // 3}
            tx = sf.chain(
                tx,
                sf.prune(weights, 0.9, **ramp, budget=sf.budgets.global_threshold()),
                sf.quantize(weights, sf.formats.integer(8)),
            )
        checkpoint = args.out / f"{name}-checkpoint.safetensors"
        path = args.out / f"{name}.safetensors"
        sf.save(path, train(model, tx, *training, args.steps, checkpoint))

        sf.load_into(model.eval(), sf.load(path))
        print(
            f"{name}: {accuracy(model, images, labels):.2%} accurate, "
            f"{sf.sparsity(sf.params(model), weights):.1%} sparse, {path.stat().st_size:,} bytes"
        )


if __name__ == "__main__":
    main()
