"""Few bits for weights and activations: trained beside brevitas, and in one shot beside llmcompressor.

On Fashion-MNIST, every weight has 4 bits and a scale per output. Every layer's input has 4 bits, but
the image has 8. A language model takes llmcompressor's schemes as they are.
"""

import copy
import importlib.util
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from rich.progress import track
from torch import nn

import sparsefn as sf
from benchmarks import language
from benchmarks.timing import show
from examples.fashion_mnist import BATCH, DATA, accuracy, network, read, train
from sparsefn.models.runner import Runner

STEPS = 3000
RATE = sf.schedules.warmup(sf.schedules.cosine(1e-2, STEPS), STEPS // 30)
BLOCKS = {"NVFP4": 16, "MXFP4": 32, "W8A8": 64}  # of the peer's Hadamard matrices
SOLVERS = {
    "default": None,
    "unequalized": sf.solvers.refit(equalizes=False),
    "rotate": sf.solvers.rotate(),
    "equalize+nearest": sf.solvers.equalize(then=sf.solvers.nearest()),
}
RECIPES = ("smoothquant", "spinquant", "smoothquant+quip")  # each before the peer's GPTQ


def ours(model, images, labels, quantized=True):
    tx = sf.adamw(RATE, weight_decay={sf.weights(model): 0.05, "*": 0.0})
    if quantized:
        inputs = {"0.0.weight": sf.formats.integer(8), "*": sf.formats.integer(4, symmetric=False)}
        weights = sf.weights(model)
        tx = sf.chain(
            tx,
            sf.quantize(weights, sf.formats.integer(4)),
            sf.quantize_activations(weights, inputs, scales=sf.scales.learned()),
        )
    with tempfile.TemporaryDirectory() as folder:
        small = train(model, tx, images, labels, STEPS, Path(folder, "sparsefn"))
    return sf.apply(lambda params, x: sf.call(model.eval(), params, {}, x)[0], small)


def brevitas(model, images, labels):
    from brevitas import nn as qnn
    from brevitas import quant

    generator = torch.get_rng_state()
    for name, layer in list(model.named_modules()):
        first = name == "0.0"
        options = {
            "weight_quant": quant.Int8WeightPerChannelFloat,
            "weight_bit_width": 4,
            "input_quant": quant.Int8ActPerTensorFloat if first else quant.Uint8ActPerTensorFloat,
            "input_bit_width": 8 if first else 4,
        }
        if isinstance(layer, nn.Conv2d):
            sizes = layer.in_channels, layer.out_channels, 3, layer.stride, 1
            twin = qnn.QuantConv2d(*sizes, bias=False, **options)
        elif isinstance(layer, nn.Linear):
            twin = qnn.QuantLinear(layer.in_features, layer.out_features, True, **options)
        else:
            continue
        twin.weight, twin.bias = layer.weight, layer.bias
        model.set_submodule(name, twin)
    torch.set_rng_state(generator)

    decayed = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": decayed, "weight_decay": 0.05}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    for step in track(range(STEPS), "brevitas"):
        for group in optimizer.param_groups:
            group["lr"] = float(RATE(torch.tensor(step)))
        rows = torch.randint(len(images), (BATCH,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    return model.eval()


def run(only=None):
    contenders = {"float": lambda *given: ours(*given, quantized=False), "sparsefn": ours}
    if importlib.util.find_spec("brevitas"):
        contenders["brevitas"] = brevitas
    rows = []
    for name, fit in contenders.items():
        if not only or name in only:
            torch.manual_seed(0)
            began = time.perf_counter()
            predict = fit(network(), *read(DATA, "train"))
            seconds = time.perf_counter() - began
            rows.append((name, 100 * accuracy(predict, *read(DATA, "t10k")), seconds))
    show("W4A4 on Fashion-MNIST", ("training", "accuracy, %", "seconds"), rows)


def sparsefn(model, batches, scheme, solver):
    tx = sf.export.scheme(model, scheme).tx
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches, solver=SOLVERS[solver])
    runner = Runner.of(model, sf.finalize(tx, *result))
    return lambda ids: runner.run(((ids,), {}))


def llmcompressor(model, batches, scheme, recipe):
    """SmoothQuant also gets the MLP's last layer. QuIP's transform of the inputs is work at run time."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import transform
    from llmcompressor.modifiers.quantization import GPTQModifier

    mappings = [
        [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
        [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
        [["re:.*down_proj"], "re:.*up_proj"],
    ]
    hadamard = {"transform_type": "hadamard", "transform_block_size": BLOCKS[scheme]}
    stages = {
        "smoothquant": transform.SmoothQuantModifier(smoothing_strength=0.5, mappings=mappings),
        "spinquant": transform.SpinQuantModifier(**hadamard),
        "quip": transform.QuIPModifier(rotations=["v"], **hadamard),
    }
    group = preset_name_to_scheme(scheme, ["Linear"])
    if scheme == "NVFP4":  # in steps as fine as FP8's: its default takes seven times as many
        group.weights.observer, group.weights.observer_kwargs = "nvfp4_expanded_mse", {"grid": 30.0}
    gptq = GPTQModifier(config_groups={"all": group}, ignore=["lm_head"])
    rows = [{"input_ids": ids[0].tolist(), "attention_mask": [1] * ids.shape[1]} for ids in batches]
    oneshot(
        model=(model := copy.deepcopy(model)),
        dataset=Dataset.from_list(rows),
        recipe=[*map(stages.get, recipe.split("+")), gptq],
        max_seq_length=language.LENGTH,
        num_calibration_samples=len(rows),
    )
    return model


@torch.no_grad()
def one_shot(data, only=None):
    """`only` holds pairs such as "NVFP4/default" and "W8A8/spinquant"."""
    dense = hf.AutoModelForCausalLM.from_pretrained(language.SMOLLM2, dtype=torch.float32)
    tests = [torch.cat(windows) for windows in language.scored_texts(data).values()]
    wanted = [Runner.of(dense).run(((ids,), {})).logits for ids in tests]
    batches, rows = language.windows(data, "valid"), []
    methods = [*SOLVERS, *(RECIPES if importlib.util.find_spec("llmcompressor") else ())]
    for pair in only or [f"{scheme}/{method}" for scheme in BLOCKS for method in methods]:
        (scheme, method), began = pair.split("/"), time.process_time()
        predict = (sparsefn if method in SOLVERS else llmcompressor)(dense, batches, scheme, method)
        seconds = time.process_time() - began
        found = (predict(ids).logits for ids in tests)
        rows.append(
            (
                scheme,
                method,
                *(f"{one:.4f}" for one in map(language.mean_kl, wanted, found)),
                seconds,
            )
        )
        print(*rows[-1], flush=True)
    show(language.SMOLLM2, ("scheme", "method", "KL, WikiText", "KL, code", "seconds"), rows)
