"""Exported models beside eager float32 and the peers: latency, and the distance from `sf.apply`."""

import collections
import copy
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn

import sparsefn as sf
from benchmarks import int8_speed, pretrained
from benchmarks.static import INT8, UINT8, shipped
from benchmarks.timing import interleaved, show

NEAREST = sf.solvers.nearest()  # a solver changes the codes, and not the time that they take


def session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # others are timed next
    return onnxruntime.InferenceSession(str(path), options)


def in_runtime(path):
    opened = session(path)
    return lambda batch: torch.from_numpy(
        opened.run(None, {k: x.numpy() for k, x in batch.items()})[0]
    )


def in_torch(model):
    return lambda batch: getattr(out := model(**batch), "logits", out)


def runtimes_own(model, batches, folder):
    """ONNX Runtime's static quantizer, after the preparation that it recommends."""
    from onnxruntime import quantization as ort

    class Reader(ort.CalibrationDataReader):
        left = ({key: x.numpy() for key, x in batch.items()} for batch in batches)

        def get_next(self):
            return next(self.left, None)

    plain, prepared, path = (folder / f"{name}.onnx" for name in ("float", "prepared", "peer"))
    sf.export.onnx(model, sf.params(model), batches[0], plain)
    ort.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    ort.quantize_static(
        prepared, path, Reader(), per_channel=True, activation_type=ort.QuantType.QUInt8
    )
    return in_runtime(path)


@torch.no_grad()
def compare(title, runs, batch, expected):
    times = interleaved(title, {n: functools.partial(run, batch) for n, run in runs.items()}, 5)
    rows = [
        (
            name,
            ms,
            times["float32"] / ms,
            f"{(runs[name](batch) - expected).norm() / expected.norm():.4f}",
        )
        for name, ms in times.items()
    ]
    show(title, ("", "ms", "times as fast", "distance from sf.apply"), rows)


def static_int8(model, batches, folder):
    tx = sf.quantize(sf.weights(model), INT8, activations=UINT8)
    small = shipped(tx, model.eval(), batches, solver=NEAREST)
    sf.export.onnx(model, small, batches[0], folder / "ours.onnx")
    runs = {
        "float32": in_torch(model),
        "sf.export.module": in_torch(sf.export.module(model, small)),
        "sf.export.onnx": in_runtime(folder / "ours.onnx"),
    }
    return runs, pretrained.forward_of(model, small)


def resnet(data, folder):
    model, batches, _ = pretrained.imagenet()
    runs, expected = static_int8(model, batches[:3], folder)
    runs["ONNX Runtime's quantizer"] = runtimes_own(model, batches[:3], folder)
    compare("ResNet-50 W8A8, batch 8", runs, batches[4], expected(batches[4]))


def distilbert(data, folder):
    model, batches, _ = pretrained.sst2(data)
    batches = [dict(batch) for batch in batches]
    runs, expected = static_int8(model, batches[:4], folder)
    longest = int(batches[5]["attention_mask"].sum(1).argmax())
    for batch in ({key: x[longest, None] for key, x in batches[5].items()}, batches[5]):
        title = "DistilBERT W8A8, {} by {} tokens".format(*batch["input_ids"].shape)
        compare(title, runs, batch, expected(batch))


def decoding(model):
    def run(batch):
        cache = hf.DynamicCache()
        steps = [model(ids, cache=cache).logits for ids in batch["input_ids"].split(1, 1)]
        return torch.cat(steps, 1).float()

    return run


def decoding_in_runtime(path):
    opened = session(path)
    names = [given.name for given in opened.get_inputs()]
    _, heads, _, width = opened.get_inputs()[-1].shape

    def run(batch):
        steps, past = [], [np.zeros((1, heads, 0, width), "float32")] * (len(names) - 3)
        for at, ids in enumerate(batch["input_ids"].split(1, 1)):
            fresh = ids.numpy(), np.ones((1, at + 1), "int64"), np.array([[at]])
            logits, *past = opened.run(None, dict(zip(names, [*fresh, *past], strict=True)))
            steps.append(logits)
        return torch.from_numpy(np.concatenate(steps, 1))

    return run


def torchao_int4(model):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    model = copy.deepcopy(model).bfloat16()
    quantize_(model.model, PrototypeInt4WeightOnlyConfig(group_size=64))
    return model


def smollm(data, folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "The tower was finished in 1889, and for forty years it was the tallest building in the world."
    batch = {
        "input_ids": hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[
            :, :16
        ]
    }
    tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=64))

    def packed(model):
        return sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))

    small, halved = packed(model), copy.deepcopy(model).bfloat16()
    sf.export.onnx(model, small, batch, folder / "ours.onnx", cache=True)
    runs = {
        "float32": decoding(model),
        "sf.export.module": decoding(sf.export.module(model, small)),
        "sf.export.onnx": decoding_in_runtime(folder / "ours.onnx"),
        "sf.export.module, bfloat16": decoding(sf.export.module(halved, packed(halved))),
        "torchao, bfloat16, its own codes": decoding(torchao_int4(model)),
    }
    compare(
        "SmolLM2-135M at 4 bits, 16 tokens one by one",
        runs,
        batch,
        pretrained.forward_of(model, small)(batch),
    )


def block_sparse(data, folder):
    model = nn.Linear(4096, 4096)
    for side, rows in itertools.product((4, 32), (1, 256)):
        tx = sf.prune("weight", 0.9, pattern=sf.patterns.block(side, side))
        small, batch = (
            sf.finalize(tx, *sf.oneshot(tx, sf.params(model))),
            {"input": torch.randn(rows, 4096)},
        )
        runs = {
            "float32": in_torch(model),
            "default (csr)": in_torch(sf.export.module(model, small)),
        }
        if side >= 16:
            runs["bsr"] = in_torch(sf.export.module(model, small, kernels={"*": "bsr"}))
        title = f"4096x4096 at 90%, blocks of {side}x{side}, batch {rows}"
        compare(title, runs, batch, pretrained.forward_of(model, small)(batch))


def channels(data, folder):
    import torch_pruning

    model, batches, _ = pretrained.imagenet()
    example = batches[0]["pixel_values"][:1]

    def halved(groups):
        tx = sf.prune(groups, 0.5)
        return sf.finalize(tx, *sf.oneshot(tx, dict(model.named_parameters())))

    def peer():
        peer.pruner = torch_pruning.pruner.BasePruner(
            peer.model,
            example,
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=0.5,
            ignored_layers=[peer.model.classifier[1]],
            output_transform=lambda out: out.logits,
        )
        peer.pruner.step()

    peer.reset = lambda: setattr(peer, "model", copy.deepcopy(model))
    groups = sf.channels(model.eval(), example)
    small = halved(groups)
    runs = {
        "torch-pruning, in place": peer,
        "sf.channels": lambda: sf.channels(model, example),
        "sf.shrink": lambda: sf.shrink(model, small, groups),
        "sf.oneshot and sf.finalize": lambda: halved(groups),
    }
    show("halving ResNet-50", ("", "ms"), interleaved("halving", runs, 5).items())
    runs = {"float32": in_torch(model), "sf.shrink": in_torch(sf.shrink(model, small, groups))}
    compare(
        "ResNet-50, half its channels, batch 8",
        runs,
        batches[1],
        pretrained.forward_of(model, small)(batches[1]),
    )


def w8a8(name, data):
    """`sf.export.module` beside eager float32, with how many layers each kernel took."""
    case = int8_speed.CASES[name](data)
    small, inputs = int8_speed.compressed(case), case.inputs[int8_speed.CALIBRATION :]
    fast, rows = sf.export.module(case.model, small), []
    applied = sf.apply(lambda params, x: sf.call(case.model, params, {}, x)[0], small)
    for x in (inputs[:1], inputs[:8]):
        with torch.no_grad():
            runs = {"float32": functools.partial(case.model, x), "ours": functools.partial(fast, x)}
            eager, ours = interleaved(name, runs, 5).values()
            exact = case.model(x)
            error = float((fast(x) - exact).norm() / (applied(x) - exact).norm())
        kernels = collections.Counter(sf.export.kernels(fast).column("kernel").values())
        counts = ", ".join(f"{count} {kernel}" for kernel, count in kernels.most_common())
        rows.append((str(len(x)), eager, ours, eager / ours, error, counts))
    columns = ("batch", "float32, ms", "sf.export.module, ms", "times as fast")
    show(f"{name} W8A8", (*columns, "error over that of sf.apply", "kernels"), rows)


def run(data, only=None):
    for name in int8_speed.CASES:
        if not only or name in only or "w8a8" in only:
            w8a8(name, data)
    for case in (resnet, distilbert, smollm, block_sparse, channels):
        if not only or case.__name__ in only:
            with tempfile.TemporaryDirectory() as folder:
                case(data, Path(folder))
