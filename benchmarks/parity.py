"""Real recipes through SparseML 1.8.0 and Neural Compressor 2.6, and through sparsefn, step by step.

Both sides get the same weights and gradients, on a small model that has each recipe's names.
"""

import copy
import logging
import re

import torch
from torch import nn

import sparsefn as sf
from benchmarks.timing import show
from sparsefn.recipes import documents
from sparsefn.recipes.importers import neural_compressor

EPOCH = 4
SPARSEML = """acdc_resnet_test_recipe.yaml pr_ac_dc_recipy.md bert-base-12layers_prune80.md
    bert_80sparsity1shot.yaml classification.transfer_learn_pruned.md imgcls_recipe_short_prune_quant.md
    mobilenet-pruned.md mobilenetv2-beans-dense-recipe.yaml obert_30epochs_dense_squad.yaml
    obert_8epochs_sparse_transfer_mnli.yaml pruning-mnistnet-one_shot-magnitude.md resnet18.yaml
    resnet50-beans-pruning-recipe.yaml resnet50-imagenette-pruned.md resnet50-pruned.md
    resnet50-pruned_quant.md""".split()
NEURAL_COMPRESSOR = """qa__pytorch_pruner__bert_mini_2in4.yaml qa__pytorch_pruner__bert_mini_4x1.yaml
    textcls__pytorch_pruner__bert_mini_mrpc_mixed.yaml
    textcls__pytorch_pruner__bert_mini_sst2_4x1.yaml""".split()
STEPS = {"start_step": 4, "end_step": 44, "update_frequency_on_step": 5}
_BERT = """attention.self.query attention.self.key attention.self.value attention.output.dense
    intermediate.dense output.dense"""


class Drift(torch.optim.Optimizer):
    """It moves by the gradient alone, so that rates can be compared apart from masks."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.123, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for leaf in self.param_groups[0]["params"]:
            leaf -= leaf.grad


def stand_in(text):
    names = [f"bert.encoder.layer.{at}.{part}" for at in range(2) for part in _BERT.split()]
    names += [
        f"layer{stage}.0.{part}"
        for stage in range(1, 5)
        for part in ("conv1", "conv2", "conv3", "downsample.0")
    ]
    names += [
        "classifier",
        "conv1",
        "head.fc",
        "input.conv",
        "sections.0.0.conv1",
        *re.findall(r"(?<![\w.:*])([a-z][\w.]*)\.weight", text),
    ]
    names = [n for n in names if n.startswith(("bert", "classifier")) or "!Pruner" not in text]
    torch.manual_seed(0)
    model = nn.Module()
    for name in dict.fromkeys(names):
        *path, last = name.split(".")
        holder = model
        for key in path:
            holder = holder._modules.setdefault(key, nn.Module())
        holder.add_module(last, nn.Linear(16, 16, bias=False))
        holder._modules[last].weight.data[0, :4] = 0  # for those that hold zeros
    return model


def give_gradients(model, update):
    generator = torch.Generator().manual_seed(update)
    for leaf in model.parameters():
        leaf.grad = torch.randn(leaf.shape, generator=generator) * 0.003 * bool(update)


def zeros(model):
    return torch.stack([leaf == 0 for leaf in model.parameters()])


def ours(recipe, model, updates):
    """The learning rate of each update, and the zeros after it."""
    optimizer, rates, masks = Drift(model.parameters()), [], []
    sf.attach(recipe.build(model, EPOCH, teacher=False), model, optimizer)
    for update in range(1, updates + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        give_gradients(model, update)
        optimizer.step()
        masks.append(zeros(model))
    return torch.tensor(rates), torch.stack(masks)


def by_sparseml(path, model, updates):
    """It prunes one update later than law 5 has it, so its first update is given no gradient."""
    from sparseml.pytorch.optim import ScheduledModifierManager as Manager

    kept = [
        m
        for m in Manager.from_yaml(str(path)).iter_modifiers()
        if not re.search("Quant|Distill", type(m).__name__)
    ]
    inner, rates, masks = Drift(model.parameters()), [], []
    optimizer = Manager(kept).modify(model, inner, steps_per_epoch=EPOCH)
    for update in range(updates + 1):
        give_gradients(model, update)
        optimizer.step()
        rates.append(inner.param_groups[0]["lr"])
        masks.append(zeros(model))
    return torch.tensor(rates[:-1]), torch.stack(masks[1:])


def by_neural_compressor(path, model, updates):
    from neural_compressor.compression.pruner.pruners import get_pruner
    from neural_compressor.compression.pruner.utils import process_config
    from neural_compressor.config import WeightPruningConfig

    section = documents.parse(path.read_text())["pruning"]["approach"]["weight_compression_pytorch"]
    newer = {old: new for new, old in neural_compressor._RENAMED.items()}
    pruners = []
    for own in section.pop("pruners"):
        given = {**section, **own, **STEPS}
        excluded = given.pop("excluded_names", []) + given.pop("extra_excluded_names", [])
        layers = {
            n: m
            for n, m in model.named_modules()
            if isinstance(m, nn.Linear) and not any(re.search(e, n) for e in excluded)
        }
        (config,) = process_config(
            WeightPruningConfig([{newer.get(k, k): v for k, v in given.items()}])
        )
        pruners.append(get_pruner(config, layers))
    optimizer, masks = Drift(model.parameters()), []
    for update in range(1, updates + 2):
        for pruner in pruners:
            pruner.on_step_begin(update)
        masks.append(zeros(model))
        give_gradients(model, update)
        for act in (
            *(p.on_before_optimizer_step for p in pruners),
            optimizer.step,
            *(p.on_after_optimizer_step for p in pruners),
        ):
            act()
    return torch.full((updates,), 0.123), torch.stack(masks[1:])


def run(data, only=None):
    logging.disable(logging.WARNING)
    cases = [(data / "recipes/sparseml" / name, by_sparseml, {}) for name in SPARSEML]
    cases += [
        (data / "recipes/neural-compressor" / n, by_neural_compressor, STEPS)
        for n in NEURAL_COMPRESSOR
    ]
    rows = []
    for path, peer, overrides in (case for case in cases if not only or case[0].name in only):
        recipe, model = sf.recipes.load(path, **overrides), stand_in(path.read_text())
        updates = recipe.steps(EPOCH) or EPOCH
        (rates, masks), (their_rates, theirs) = (
            peer(path, copy.deepcopy(model), updates),
            ours(recipe, model, updates),
        )
        gaps = (masks.float().mean((1, 2, 3)) - theirs.float().mean((1, 2, 3))).abs()
        unequal = int((~torch.isclose(rates, their_rates, 1e-5, 1e-12)).sum())
        differing = (masks != theirs).float().mean((1, 2, 3))
        rows.append(
            (
                path.name,
                str(updates),
                str(unequal),
                f"{gaps.max():.4f}",
                f"{differing.max():.4f}",
                str(int(differing.count_nonzero())),
            )
        )
    show(
        "beside the peers",
        (
            "recipe",
            "updates",
            "unequal rates",
            "largest gap in sparsity",
            "in masks",
            "updates with a gap",
        ),
        rows,
    )
