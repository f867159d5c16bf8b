"""The command on a mixture of experts, under a memory cap of a third of its size. Linux only.

It is killed on the way, and run again. The cap is on the process's data, which counts what the
interpreter and its libraries reserve, so the model must be three times that and more.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.timing import show
from sparsefn.models.module_names import block_of
from sparsefn.models.pretrained import PublishedNames, blank_model

WORDS = 1024
CONFIG = {
    "vocab_size": WORDS,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 160,
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "float32",
}


def write_model(folder):
    """Random weights under the published names, with a tensor for each expert."""
    model, blocks, index = blank_model(transformers.Qwen3MoeConfig(**CONFIG)), {}, {}
    model.config.save_pretrained(folder)
    for name, leaf in model.named_parameters():
        blocks.setdefault(block_of(name), {})[name] = leaf.shape
    names = PublishedNames(model)
    for at, shapes in enumerate(blocks.values()):
        own = {n: torch.randn(s) / 50 if s[1:] else torch.ones(s) for n, s in shapes.items()}
        tensors = {key: leaf.clone() for key, leaf in names.converted(own).items()}
        save_file(tensors, folder / (file := f"model-{at:05}.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def run(only=None):
    """`only` names the solver, which is "fast" by default."""
    with tempfile.TemporaryDirectory() as scratch:
        dense, small, text = (Path(scratch, name) for name in ("dense", "small", "text.txt"))
        write_model(dense)
        text.write_text(" ".join(f"w{token}" for token in torch.randint(WORDS, (256,))))
        cap = size_of(dense) // 3
        command = [sys.executable, "-m", "sparsefn", "compress", dense, "--out", small, "--json"]
        command += ["--data", text, "--samples", "1", "--length", "128"]
        command += ["--solver", only[0] if only else "fast"]

        def start():
            return subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
                # Each thread reserves a stack and a heap, which count though they are not used.
                env={**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )

        began, first = time.perf_counter(), start()
        last_before_kill = f"shard-{CONFIG['num_hidden_layers'] + 20:05}.safetensors"
        if only == ["nearest"]:  # it writes each block once, where a solver first copies its norms
            last_before_kill = "shard-00020.safetensors"
        while first.poll() is None and not any(small.rglob(last_before_kill)):
            time.sleep(0.5)
        first.kill()
        first.wait()
        second = start()
        printed = second.communicate()[0]
        if second.returncode:
            raise SystemExit("the command failed")
        table, usage = json.loads(printed), resource.getrusage(resource.RUSAGE_CHILDREN)
        figures = {
            "checkpoint, MB": size_of(dense) / 1e6,
            "cap on the process's data, MB": cap / 1e6,
            "peak resident, MB": usage.ru_maxrss * 1024 / 1e6,
            "folder, MB": size_of(small) / 1e6,
            "it chose to stream": str(table["summary"]["streamed"]),
            "KL to the dense model": f"{table['rows']['after']['kl']:.4f}",
            "seconds": time.perf_counter() - began,
            "seconds of CPU": usage.ru_utime + usage.ru_stime,
        }
        show("streaming", ("", ""), figures.items())
