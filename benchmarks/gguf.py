"""Our GGUF files beside llama.cpp's own, by size and by `llama-perplexity`'s KL to the float16 file.

Each result is kept in the work folder, so a run goes on where the last one stopped. Delete a result to
measure it again. `--only gpt2/Q4_K_M` makes one file of llama.cpp's, and `--only gpt2/ours-Q2_K` ours of
the size of its Q2_K. Patterns such as `'*/ours-*'` work too.
"""

import argparse
import fnmatch
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers as hf

import sparsefn as sf
from benchmarks import language
from benchmarks.timing import show
from sparsefn.cli import windows
from sparsefn.storage.gguf.container import read_header

MODELS = {"smollm2": language.SMOLLM2, "gpt2": "openai-community/gpt2"}
THEIRS = ("IQ3_XXS", "Q2_K", "Q3_K_M", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K")
# From 2.6 to 6.6 bits a weight, by name. Few of SmolLM2's rows can take less than 4.5.
SIZES = {
    "smollm2": ("Q2_K", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K"),
    "gpt2": ("Q2_K", "Q3_K_M", "IQ4_NL", "Q5_K_M", "Q6_K"),
}
CHUNKS = {"WikiText": 12, "code": 6}
THREADS = torch.get_num_threads()
PICTURE = Path(__file__).resolve().parents[1] / "docs" / "gguf.png"


def tool(*arguments):
    done = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        sys.exit(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def kept(path, make):
    """`path`, which `make` writes under another name unless it is there."""
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.replace(path)
    return path


class Bench:
    """The files of one model."""

    def __init__(self, name, data, folder):
        self.name, self.data, self.folder = name, data / "wikitext-2", folder
        folder.mkdir(parents=True, exist_ok=True)

    def float16(self):
        def make(path):
            model = hf.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
            tokenizer = hf.AutoTokenizer.from_pretrained(self.name)
            sf.export.gguf(model, sf.params(model), path, tokenizer=tokenizer, floats="F16")

        return kept(self.folder / "F16.gguf", make)

    def importance(self):
        """From the very windows that `sparsefn compress` takes of the validation split."""

        def make(path):
            tokenizer, size = hf.AutoTokenizer.from_pretrained(self.name), language.LENGTH
            text = (self.data / "wiki.valid.raw").read_text("utf-8")
            found = windows.windows_of(tokenizer, [text], size, 2 * language.WINDOWS)
            chosen = windows.split_windows(found, language.WINDOWS, size, "")[0]
            file = self.folder / "calibration.txt"
            file.write_text(tokenizer.decode(torch.cat(chosen).flatten()), "utf-8")
            tool("llama-imatrix", *reading(self.float16(), file), "--no-ppl", "-o", path)

        return kept(self.folder / "imatrix.gguf", make)

    def logits(self, text):
        def make(path):
            file = self.data / "wiki.test.raw"
            if text == "code":
                lines = inspect.getsource(argparse).splitlines(keepends=True)
                (file := self.folder / "code.txt").write_text("".join(lines[149:]), "utf-8")
            options = ["--chunks", CHUNKS[text], "--kl-divergence-base", path]
            tool("llama-perplexity", *reading(self.float16(), file), *options)

        return kept(self.folder / f"{text}.logits", make)

    def divergence(self, file, text):
        options = ["--kl-divergence-base", self.logits(text), "--kl-divergence"]
        printed = tool("llama-perplexity", *reading(file), *options)
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])

    def quantize(self, scheme, path, *options):
        given = ["--imatrix", self.importance(), *options]
        tool("llama-quantize", *given, self.float16(), path, scheme, THREADS)

    def compress(self, size, path):
        options = ["--size", size, "--data", self.data / "wiki.valid.raw", "--out", path]
        command = [sys.executable, "-m", "sparsefn", "compress", self.name, *options]
        subprocess.run(list(map(str, command)), check=True)

    def speeds(self, file):
        """Tokens a second of `file`, and of the one that llama.cpp makes with the same types."""
        types, twin = self.folder / "types.txt", self.folder / "same-types.gguf"
        tensors = read_header(file).tensors
        types.write_text("".join(f"^{re.escape(n)}$={x.type}\n" for n, x in tensors.items()))
        options = ["--tensor-type-file", types, "--token-embedding-type"]
        self.quantize("Q8_0", twin, *options, tensors["token_embd.weight"].type)
        both = ",".join(map(str, [file, twin] * 3))  # in turns, so that a slow minute slows both
        options = ["-p", 0, "-n", 64, "-r", 1, "-t", THREADS, "-o", "json"]
        rates = [run["avg_ts"] for run in json.loads(tool("llama-bench", "-m", both, *options))]
        twin.unlink()
        return max(rates[::2]), max(rates[1::2])

    def result(self, label):
        def make(path):
            file, peer = self.folder / f"{label}.gguf", label.removeprefix("ours-")
            if label == peer:
                self.quantize(label, file)
            else:
                self.compress(self.result(peer)["bytes"], file)
            found = {text: self.divergence(file, text) for text in CHUNKS}
            found |= {"bytes": file.stat().st_size}
            path.write_text(
                json.dumps(found | ({} if label == peer else {"speeds": self.speeds(file)}))
            )
            print(self.name, label, path.read_text(), flush=True)

        return json.loads(kept(self.folder / f"{label}.json", make).read_text())

    def results(self, labels):
        """Those that are measured so far."""
        return {x: self.result(x) for x in labels if (self.folder / f"{x}.json").exists()}


def reading(model, text=None):
    return ["-m", model, "-c", language.LENGTH, "-t", THREADS, *(["-f", text] if text else [])]


def report(name, theirs, ours):
    def cells(result):
        return [f"{result['bytes'] / 1e6:.1f}", *(f"{result[text]:.4f}" for text in CHUNKS)]

    show(f"{name}, llama.cpp", ("", "MB", *CHUNKS), [(x, *cells(r)) for x, r in theirs.items()])
    rows = []
    for label, result in ours.items():
        # Ours is a few bytes short of the size that it was given, so that file counts too.
        limit = theirs[label.removeprefix("ours-")]["bytes"]
        best = {x: min(r[x] for r in theirs.values() if r["bytes"] <= limit) for x in CHUNKS}
        shares = [result[text] / best[text] for text in CHUNKS]
        rows.append((label, *cells(result), *shares, *result["speeds"]))
    shares = [f"{text}, of their best" for text in CHUNKS]
    show(f"{name}, ours", ("", "MB", *CHUNKS, *shares, "tokens/s", "same types"), rows)


def plot(results):
    from matplotlib import figure, ticker

    drawing = figure.Figure((9, 3.6), layout="constrained")
    for axes, (name, (theirs, ours)) in zip(drawing.subplots(1, 2), results.items(), strict=True):
        for maker, colour, found in (("llama.cpp", "0.45", theirs), ("sparsefn", "C0", ours)):
            points = sorted(found.values(), key=lambda result: result["bytes"])
            sizes = [result["bytes"] / 1e6 for result in points]
            for text, style in zip(CHUNKS, ("o-", "s--"), strict=True):
                values = [result[text] for result in points]
                axes.plot(sizes, values, style, color=colour, ms=4, label=f"{maker}, {text}")
        axes.set(title=name.rpartition("/")[2], xlabel="file size (MB)", yscale="log")
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.grid(alpha=0.3, which="both")
    drawing.axes[0].set_ylabel("KL divergence from float16")
    drawing.axes[0].legend()
    drawing.savefig(PICTURE, dpi=130)


def run(data, work, only=None):
    results = {}
    for short, name in MODELS.items():
        bench = Bench(name, data, work / short)
        labels = THEIRS, [f"ours-{peer}" for peer in SIZES[short]]
        for label in (*labels[0], *labels[1]):
            if any(fnmatch.fnmatch(f"{short}/{label}", pattern) for pattern in only or ["*"]):
                bench.result(label)
        results[name] = [bench.results(some) for some in labels]
        report(name, *results[name])
    if all(ours for _, ours in results.values()):
        plot(results)
