"""Int8 exports beside float and each runtime's own quantizer: latency, and distance from float.

Images are 224 by 224, and texts are 128 tokens. `OMP_NUM_THREADS` sets the threads of every runtime.
With one thread, times are CPU time.
"""

import collections
import csv
import functools
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from benchmarks import pretrained
from benchmarks.static import INT8, UINT8, shipped
from benchmarks.timing import interleaved, show
from sparsefn.export.onnx import runtimes
from sparsefn.export.onnx.tracing import quiet

CALIBRATION, TESTS = 48, 200
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


class Case(NamedTuple):
    """A model from one tensor to another, and its inputs. The first `CALIBRATION` calibrate it.

    `labelled` has batches of other inputs, each with its labels.
    """

    model: nn.Module
    inputs: torch.Tensor
    is_transformer: bool = False
    dynamic: bool = False
    labelled: tuple = ()


class Unwrapped(nn.Module):
    def __init__(self, model, pick):
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x):
        return self.pick(self.model(x))


def images(data):
    """Those of `photos.npy` (uint8, `[N, 224, 224, 3]`) if there is one, else crops of a few."""
    if (data / "photos.npy").exists():
        return torch.from_numpy(np.load(data / "photos.npy")).permute(0, 3, 1, 2).contiguous() / 255
    return pretrained.crops(pretrained.PHOTOGRAPHS, (CALIBRATION + TESTS) // 8, 0)


def from_timm(name, data):
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    mean, deviation = (
        torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
    )
    return Case(model, (images(data) - mean) / deviation)


def vit(data):
    import transformers as hf

    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Case(Unwrapped(model, lambda out: out.logits).eval(), images(data) * 2 - 1, True)


def validation_sentences(tokenizer, data):
    """SST-2's, in batches of one length."""
    by_length = collections.defaultdict(list)
    with (data / "sst-2" / "dev.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            ids = tokenizer(row["sentence"]).input_ids
            by_length[len(ids)].append((ids, int(row["label"])))
    return tuple(tuple(map(torch.tensor, zip(*rows, strict=True))) for rows in by_length.values())


def text(name, dynamic, data):
    import transformers as hf

    reviews = (data / "sst-2" / "train.tsv").read_text("utf-8").splitlines()[1:4000]
    words = " ".join(max(line.split("\t"), key=len) for line in reviews)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(words, add_special_tokens=False, verbose=False).input_ids)
    ids = ids[: 126 * (CALIBRATION + 16)].view(-1, 126)
    ids = F.pad(
        F.pad(ids, (1, 0), value=tokenizer.cls_token_id), (0, 1), value=tokenizer.sep_token_id
    )
    if "sst-2" in name:
        model = hf.AutoModelForSequenceClassification.from_pretrained(name)
        model = Unwrapped(model, lambda out: out.logits).eval()
        return Case(model, ids, True, dynamic, validation_sentences(tokenizer, data))
    model = hf.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Case(Unwrapped(model, lambda out: out[0].mean(1)).eval(), ids, True, dynamic)


CASES = {
    "mobilenetv2": functools.partial(from_timm, "mobilenetv2_100.ra_in1k"),
    "mobilenetv3": functools.partial(from_timm, "mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": functools.partial(from_timm, "efficientnet_b0.ra_in1k"),
    "resnet18": functools.partial(from_timm, "resnet18.a1_in1k"),
    "resnet50": functools.partial(from_timm, "resnet50.a1_in1k"),
    "minilm": functools.partial(text, "sentence-transformers/all-MiniLM-L6-v2", True),
    "distilbert": functools.partial(
        text, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", False
    ),
    "vit": vit,
}


def compressed(case):
    weights = sf.weights(case.model)
    if not case.dynamic:
        tx = sf.quantize(weights, INT8, activations=UINT8)
        return shipped(tx, case.model, case.inputs[:CALIBRATION].split(8))
    tx = sf.quantize(weights, INT8, activations=UINT8, dynamic="tensor")
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(case.model)))


def write_float(case, path):
    with quiet():
        free = ({0: torch.export.Dim.AUTO},)
        options = {"dynamic_shapes": free, "input_names": ["x"], "external_data": False}
        torch.onnx.export(case.model, (case.inputs[:2],), path, verbose=False, **options)


def write_runtimes_own(case, plain, path):
    """ONNX Runtime's quantizer, after the preparation that it recommends."""
    from onnxruntime import quantization as ort

    class Reader(ort.CalibrationDataReader):
        left = ({"x": x.numpy()} for x in case.inputs[:CALIBRATION].split(1))

        def get_next(self):
            return next(self.left, None)

    ort.quant_pre_process(plain, path, skip_symbolic_shape=True)
    if case.dynamic:
        ort.quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "Gemm"])
        return
    kinds = ["MatMul", "Gemm"] if case.is_transformer else None
    options = {"activation_type": ort.QuantType.QUInt8, "op_types_to_quantize": kinds}
    ort.quantize_static(path, path, Reader(), per_channel=True, **options)


def write_nncf(case, plain, path):
    import nncf
    import openvino

    samples = nncf.Dataset([x.numpy() for x in case.inputs[:CALIBRATION].split(1)])
    options = {"model_type": nncf.ModelType.TRANSFORMER} if case.is_transformer else {}
    model = openvino.Core().read_model(plain)
    began = CLOCK()
    model = nncf.quantize(model, samples, preset=nncf.QuantizationPreset.MIXED, **options)
    print(f"NNCF calibrates in {CLOCK() - began:.1f} s")
    openvino.save_model(model, path, compress_to_fp16=False)


def in_runtime(runtime, path):
    session = runtimes.load(runtime, path, threads=torch.get_num_threads())
    return lambda x: session.run({"x": x})[0]


def contenders(case, folder):
    """By the float model that each is measured against, and then by name."""
    began = CLOCK()
    model, small, example = case.model, compressed(case), case.inputs[:1]
    print(f"sparsefn calibrates in {CLOCK() - began:.1f} s")
    plain, own, nncf = folder / "float.onnx", folder / "own.onnx", folder / "nncf.xml"
    write_float(case, plain)
    write_runtimes_own(case, plain, own)
    write_nncf(case, plain, nncf)

    def exported(runtime):
        path = folder / f"{runtime}.onnx"
        table = sf.export.onnx(model, small, example, path, runtime=runtime, input_names=["x"])
        integer = sum("operator" in row for row in table.values())
        return {
            f"sf.export.onnx, {integer} of {len(table)} layers in int8": in_runtime(runtime, path)
        }

    return {
        "PyTorch": {"float": model, "sf.export.module": sf.export.module(model, small)},
        "ONNX Runtime": {
            "float": in_runtime("onnxruntime", plain),
            **exported("onnxruntime"),
            "its own quantizer": in_runtime("onnxruntime", own),
        },
        "OpenVINO": {
            "float": in_runtime("openvino", plain),
            **exported("openvino"),
            "NNCF": in_runtime("openvino", nncf),
        },
    }


def distances(found, exact):
    """The error of the outputs, and as logits their KL divergence and the agreement of the top class."""
    log_shares = (x.log_softmax(1) for x in (found, exact))
    divergence = F.kl_div(*log_shares, log_target=True, reduction="batchmean")
    agreement = (found.argmax(1) == exact.argmax(1)).float().mean()
    return f"{(found - exact).norm() / exact.norm():.4f}", f"{divergence:.5f}", f"{agreement:.1%}"


@torch.no_grad()
def compare(title, case, groups):
    runs = {
        (runtime, name): run for runtime, group in groups.items() for name, run in group.items()
    }
    tests = case.inputs[CALIBRATION:][:TESTS]
    outputs = {key: torch.cat([run(x) for x in tests.split(8)]) for key, run in runs.items()}
    times = [
        interleaved(
            title,
            {key: functools.partial(run, tests[:size]) for key, run in runs.items()},
            5,
            CLOCK,
        )
        for size in (1, 8)
    ]
    rows = [
        (
            *key,
            *(x for ms in times for x in (ms[key], ms[key[0], "float"] / ms[key])),
            *distances(outputs[key], outputs["PyTorch", "float"]),
        )
        for key in runs
    ]
    speeds = ("ms, batch 1", "x float", "ms, batch 8", "x float")
    show(title, ("runtime", "", *speeds, "error", "KL", "agreement"), rows)
    if case.labelled:
        labels = torch.cat([y for _, y in case.labelled])
        ours = [pair for pair in groups["ONNX Runtime"].items() if pair[0].startswith("sf.")]
        for name, run in [("float", case.model), *ours]:  # the other files have a fixed length
            found = torch.cat([run(x).argmax(1) for x, _ in case.labelled])
            print(f"{name}: {(found == labels).float().mean():.2%} right")


def run(data, only=None):
    for name, make in CASES.items():
        if not only or name in only:
            with tempfile.TemporaryDirectory() as folder:
                case = make(data)
                compare(name, case, contenders(case, Path(folder)))
