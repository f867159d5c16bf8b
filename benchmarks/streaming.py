"""Streaming a checkpoint under a memory cap of half its size, killed on the way and resumed."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import sparsefn as sf
from benchmarks.timing import show

BLOCKS, WIDTH = 360, 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def compress(folder, cap):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with sf.without_weights():
        model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    weights = sf.weights(model)
    tx = sf.chain(
        sf.prune(weights, 0.5, pattern=sf.patterns.n_of_m(2, 4)),
        sf.quantize(weights, sf.formats.integer(8)),
    )
    batches = torch.randn(2, 128, WIDTH, generator=torch.Generator().manual_seed(0)).unbind()
    sf.oneshot_checkpoint(
        tx, model, folder / "dense", folder / "small", batches=batches, solver=sf.solvers.wanda()
    )


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "dense").mkdir()
        for at in range(BLOCKS):
            leaves = {f"{at}.{name}": leaf for name, leaf in Block().state_dict().items()}
            save_file(leaves, folder / "dense" / f"{at}.safetensors")
        size = sum(file.stat().st_size for file in (folder / "dense").iterdir())
        command = [sys.executable, "-m", "benchmarks.streaming", scratch, str(size // 2)]
        began, first = time.perf_counter(), subprocess.Popen(command)
        while (
            first.poll() is None
            and not (folder / "small" / f"shard-{BLOCKS + 60:05}.safetensors").exists()
        ):
            time.sleep(0.1)
        first.kill()
        first.wait()
        subprocess.run(command, check=True)
        figures = {
            "checkpoint, MB": size / 1e6,
            "cap on the process's data, MB": size / 2e6,
            "peak resident, MB": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3,
            "result, MB": sum(
                file.stat().st_size for file in (folder / "small").glob("*.safetensors")
            )
            / 1e6,
            "seconds": time.perf_counter() - began,
        }
        show("streaming", ("", ""), figures.items())


if __name__ == "__main__":
    compress(Path(sys.argv[1]), int(sys.argv[2]))
