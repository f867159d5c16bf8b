"""Channels and heads removed in one shot, beside each importance of torch-pruning on the same data.

The peer gets the loss on the dense model's own answers, and new BatchNorm statistics. Where the budget
is in FLOPs, it takes the least ratio that saves as many, in each layer and across layers.
"""

import copy
import functools
import warnings

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsefn as sf
from benchmarks import int8_speed, language, pretrained, slimming
from benchmarks.inference import in_runtime, in_torch
from benchmarks.int8_speed import CALIBRATION, CLOCK
from benchmarks.timing import interleaved, show

IMPORTANCES = ("GroupMagnitude", "LAMP", "FPGM", "GroupTaylor", "GroupHessian")
DISTILBERT_CUT = 0.55  # of its FLOPs, as norms and activations take time too


def ours(model, batches, share, include=None, **options):
    groups = sf.channels(model, batches[0], include=include)
    tx = sf.prune(groups, share, **options)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    return sf.shrink(model, sf.finalize(tx, *result), groups)


@torch.no_grad()
def flops(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    return counter.get_total_flops()


class Peer:
    """torch-pruning on copies of a model. It narrows the outputs of the layers in `cut`."""

    def __init__(self, model, batches, cut, heads=None):
        self.model, self.batches, self.cut, self.heads = model, batches, cut, heads or {}
        self.gradients = {name: 0 for name, _ in model.named_parameters()}
        self.squares = dict(self.gradients)
        for batch in batches:
            logits = model(**batch).logits
            if logits.ndim == 3:  # a language model has its text for labels
                loss = F.cross_entropy(logits[0, :-1], batch["input_ids"][0, 1:])
            else:
                loss = F.cross_entropy(logits, logits.argmax(-1))
            found = torch.autograd.grad(loss, [*model.parameters()])
            for name, gradient in zip(self.gradients, found, strict=True):
                self.gradients[name] += gradient
                self.squares[name] += gradient.square()

    def pruned(self, importance, ratio, across_layers=False):
        import torch_pruning as tp

        model = copy.deepcopy(self.model)
        scorer = getattr(tp.importance, f"{importance}Importance")()
        for name, leaf in model.named_parameters():
            leaf.grad = self.gradients[name]
        if importance == "GroupHessian":  # its `accumulate_grad` keeps only the last batch
            scorer._accu_grad = {x: self.squares[name] for name, x in model.named_parameters()}
            scorer._counter = dict.fromkeys(scorer._accu_grad, len(self.batches))
        layers = {n: x for n, x in model.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}
        with warnings.catch_warnings(action="ignore"):
            tp.pruner.BasePruner(
                model,
                {key: x[:1, ...] for key, x in self.batches[0].items()},
                scorer,
                global_pruning=across_layers,
                pruning_ratio=ratio,
                max_pruning_ratio=0.9,
                ignored_layers=[x for name, x in layers.items() if not self.cut(name)],
                num_heads={layers[name]: count for name, count in self.heads.items()},
                prune_num_heads=True,
                prune_head_dims=False,
                head_pruning_ratio=ratio if self.heads else 0.0,
                output_transform=lambda out: out.logits,
            ).step()
        model.zero_grad()
        return model

    def within(self, limit):
        """By name, each importance's model of at most `limit` FLOPs on the first sample."""
        sample = {key: x[:1] for key, x in self.batches[0].items()}
        for importance in IMPORTANCES:
            for across_layers in (False, True):
                low, high = 0.0, 0.8
                for _ in range(6):
                    middle = (low + high) / 2
                    fits = flops(self.pruned(importance, middle, across_layers), sample) <= limit
                    low, high = (low, middle) if fits else (middle, high)
                name = f"torch-pruning, {importance}{', global' * across_layers}"
                yield name, self.pruned(importance, high, across_layers)


def timed(name, make):
    began, made = CLOCK(), make()
    print(f"{name} took {CLOCK() - began:.0f} s", flush=True)
    return name, made


def smollm2(data, with_peer):
    model = hf.AutoModelForCausalLM.from_pretrained(language.SMOLLM2, dtype=torch.float32)
    batches = [{"input_ids": ids} for ids in language.windows(data, "valid")[::2]]
    tests = language.scored_texts(data).values()

    def contenders():
        yield "dense", model
        yield timed("sparsefn", lambda: ours(model, batches, 0.25, "*mlp*"))
        if with_peer:
            peer = Peer(model, batches, lambda name: name.endswith(("gate_proj", "up_proj")))
            for importance in IMPORTANCES:
                yield f"torch-pruning, {importance}", peer.pruned(importance, 0.25)

    rows = [
        (name, *(language.perplexity(narrow, text) for text in tests))
        for name, narrow in contenders()
    ]
    show("SmolLM2 without a quarter of its MLPs: perplexity", ("", "WikiText", "code"), rows)


def resnet50(data, with_peer):
    """The pictures have no labels, so the score is agreement with the dense model's top class."""
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images = (int8_speed.images(data) - mean) / deviation
    batches = [{"pixel_values": part} for part in images[:CALIBRATION].split(8)]
    sample = {"pixel_values": images[:1]}

    @torch.no_grad()
    def logits(model):
        return torch.cat([model(part).logits for part in images[CALIBRATION:].split(8)])

    def contenders():
        yield timed("sparsefn", lambda: ours(model, batches, 0.3, budget=sf.budgets.flops()))
        free = sf.budgets.flops(alike=False)
        yield timed("sparsefn, alike=False", lambda: ours(model, batches, 0.3, budget=free))
        if with_peer:
            peer = Peer(model, batches, lambda name: "classifier" not in name)
            for name, narrow in peer.within(0.7 * flops(model, sample)):
                yield name, narrow
                torch.optim.swa_utils.update_bn([images[:CALIBRATION]], narrow)
                yield f"{name}, new statistics", narrow

    wanted, rows = logits(model), []
    for name, narrow in contenders():
        found, saved = logits(narrow), 1 - flops(narrow, sample) / flops(model, sample)
        agreement = float((found.argmax(1) == wanted.argmax(1)).float().mean())
        rows.append((name, 100 * saved, 100 * agreement, language.mean_kl(wanted, found)))
        print(*rows[-1], flush=True)
    show("ResNet-50", ("", "FLOPs saved, %", "agreement, %", "KL"), rows)


def distilbert(data, with_peer):
    model, validation, score = pretrained.sst2(data)
    batches = slimming.sentences(model, data, 512)
    sample = {key: x[:1] for key, x in batches[0].items()}
    budget = sf.budgets.flops(alike=False)
    narrow = timed("sparsefn", lambda: ours(model, batches, DISTILBERT_CUT, budget=budget))[1]
    runs = {}
    for name, one in {"dense": model, "sparsefn": narrow}.items():
        sf.export.onnx(one, sf.params(one), batches[0], f"{name}.onnx")
        runs[name] = in_runtime(f"{name}.onnx")
    ms = interleaved(
        "ONNX", {n: functools.partial(x, batches[5]) for n, x in runs.items()}, 5, CLOCK
    )
    rows = [(name, score(run), ms[name], ms["dense"] / ms[name]) for name, run in runs.items()]
    if with_peer:
        queries = ("q_lin", "k_lin", "v_lin")
        heads = {name: 12 for name, _ in model.named_modules() if name.endswith(queries)}
        peer = Peer(model, batches, lambda name: name.endswith((*queries, "lin1")), heads)
        for name, one in peer.within(flops(narrow, sample)):
            rows.append((name, torch.no_grad()(score)(in_torch(one)), "", ""))
    show("DistilBERT on SST-2", ("", "accuracy", "ms in ONNX Runtime", "x dense"), rows)
    slimming.recover_and_round(narrow, model, data, validation[5], score)


def run(data, only=None):
    """`only` holds names of models. With "ours" among them, the peer is left out."""
    for part in (smollm2, resnet50, distilbert):
        if not only or part.__name__ in only:
            part(data, "ours" not in (only or ()))
