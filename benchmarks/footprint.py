"""Peak memory and the cold first step, each measured in a process of its own. Linux only."""

import gc
import importlib.util
import itertools
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import sparsefn as sf
from benchmarks import workloads
from benchmarks.contenders import contenders
from benchmarks.timing import seconds, show


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_peak(fn):
    """How far memory rises above its level now while `fn` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    fn()
    return megabytes("VmHWM") - before


def tensor_megabytes():
    gc.collect()
    plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
    storages = (t.untyped_storage() for t in plain if torch._C._has_storage(t) and t.is_cpu)
    return sum({s._cdata: s.nbytes() for s in storages}.values()) / 2**20


def step_memory(workload, contender):
    model, batch = workloads.build(workload)
    before = tensor_megabytes()
    step = contenders()[contender](model, batch)
    step()
    step()
    held = tensor_megabytes() - before
    return held + extra_peak(step), megabytes("VmHWM")


def threshold_memory():
    shapes = [(49152, 576)] + [(1536, 576)] * 90 + [(576, 576)] * 60 + [(192, 576)] * 60
    params = {f"w{index}": torch.randn(shape) for index, shape in enumerate(shapes)}
    weights = sum(leaf.nbytes for leaf in params.values()) / 2**20
    tx = sf.prune("*", 0.9, budget=sf.budgets.global_threshold())
    took = []
    peak = extra_peak(lambda: took.append(seconds(lambda: sf.oneshot(tx, params))))
    return weights, peak - 1.25 * weights, took[0]  # the results are the weights and their masks


def first_step(workload):
    return seconds(contenders()["sparsefn"](*workloads.build(workload)))


def alone(fn, *args, **environment):
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(fn, *args).result()


def memory():
    # glibc then returns each large block at once, so that resident memory follows live tensors.
    prompt = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    rows = [
        (workload, name, *alone(step_memory, workload, name, **prompt))
        for workload in ("wide-mlp", "cnn")
        for name in ("sparsefn", "sparsefn compile=False", "torch.ao")
    ]
    show("peak memory of a step", ("workload", "step", "tensors, MB", "process, MB"), rows)
    columns = ("weights, MB", "beyond inputs and results, MB", "seconds")
    show("one global threshold over 135M weights", columns, [alone(threshold_memory)])


def cold():
    rows = []
    for workload in ("small-mlp", "wide-mlp"):
        with tempfile.TemporaryDirectory() as empty:
            caches = {"TORCHINDUCTOR_CACHE_DIR": empty, "TMPDIR": empty}
            rows.append((workload, alone(first_step, workload, **caches)))
    show("the first step, with empty compiler caches", ("workload", "seconds"), rows)


def oneshot_memory(data, target, method, layers):
    """With the protocol of `language`, in a process that has done nothing else."""
    import transformers

    from benchmarks import language

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows = pool.submit(_calibration_rows, data).result()  # tokenizing leaves holes in the heap
    depth = {} if layers is None else {"num_hidden_layers": layers}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        language.SMOLLM2, dtype=torch.float32, **depth
    )
    batches, goal = list(map(torch.tensor, rows)), language.TARGETS[target]

    def work():
        if method == "llmcompressor":
            language.llmcompressor(model, batches, *goal)
        else:
            tx, params = language.chain(model, *goal), dict(model.named_parameters())
            sf.oneshot(tx, params, model=model, batches=batches, solver=language.SOLVERS[method])

    loaded, began = megabytes("VmRSS"), time.process_time()
    return loaded, loaded + extra_peak(work), time.process_time() - began


def _calibration_rows(data):
    from benchmarks import language

    return [window.tolist() for window in language.windows(data, "valid")]


def oneshot(data, only=None):
    """`only` holds pairs such as "4 bits/default"."""
    pairs = ["4 bits/default", "4 bits/fast", "2:4/default"]
    pairs += ["4 bits/llmcompressor"] if importlib.util.find_spec("llmcompressor") else []
    rows = [
        (*pair.split("/"), *alone(oneshot_memory, data, *pair.split("/"), None))
        for pair in only or pairs
    ]
    columns = ("target", "method", "with the model loaded, MB", "peak, MB", "seconds of CPU")
    show("memory of one-shot compression", columns, rows)


def depth():
    def solve(layers):
        blocks = ((torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(layers))
        model, began = torch.nn.Sequential(*itertools.chain(*blocks)), time.process_time()
        tx = sf.quantize(sf.weights(model), sf.formats.integer(4))
        sf.oneshot(tx, sf.params(model), model=model, batches=[torch.randn(32, 16)])
        return str(layers), (took := time.process_time() - began), 1000 * took / layers

    solve(8)
    columns = ("layers", "seconds of CPU", "ms for each layer")
    show("one-shot time by depth", columns, [solve(layers) for layers in (250, 2000)])
