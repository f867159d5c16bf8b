"""One mask refresh for each score and pattern: score, select, and zero the weights.

SparseML and Neural Compressor take part where they are installed.
"""

import importlib.util
import os
from functools import partial

import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import sparsefn as sf
from benchmarks.timing import interleaved, show

os.environ["NM_DISABLE_ANALYTICS"] = "True"
P, S = sf.patterns, sf.scores
GRADIENTS = 16  # a second-order refresh includes taking in this many


def layers_of(count, outputs, inputs):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for _ in range(count))
    for layer in layers:
        layer.weight.grad = torch.randn_like(layer.weight)
    return layers


def ours(layers, sparsity, steps=1, **options):
    params = sf.params(layers)
    grads = {name: leaf.grad for name, leaf in layers.named_parameters()}
    tx = sf.prune("*", sparsity, start=steps, **options)
    if not options.get("score", S.magnitude()).needs_gradients:
        return lambda: sf.oneshot(tx, params)
    if steps > 1:
        return in_compiled_steps(sf.chain(sf.sgd(0.0), tx), params, grads, steps)
    first = tx.init(params)

    def refresh():
        return sf.apply_updates(params, tx.update(grads, first, params)[0])

    return refresh


def in_compiled_steps(tx, params, grads, steps):
    step = sf.make_step(lambda p: sum((p[n] * grads[n]).sum() for n in p), tx, donate=True)
    run = []

    def refresh():
        for _ in range(steps):
            run[:] = step(*run)[:2]

    def reset():
        run[:] = {name: leaf.clone() for name, leaf in params.items()}, tx.init(params)

    refresh.reset = reset
    return refresh


def by_torch(layers, method):
    def refresh():
        weights = [layer.weight.detach() for layer in layers]
        masks = [method.compute_mask(weight, torch.ones_like(weight)) for weight in weights]
        return [weight * mask for weight, mask in zip(weights, masks, strict=True)], masks

    return refresh


def by_sparseml(layers, sparsity, mask="unstructured", score="magnitude", steps=1, **options):
    from sparseml.pytorch.sparsification import pruning
    from sparseml.pytorch.sparsification.pruning import mask_creator
    from sparseml.pytorch.sparsification.pruning import modifier_pruning_obs as obs

    weights = [layer.weight for layer in layers]
    start = [weight.detach().clone() for weight in weights]
    scorers = {
        "magnitude": pruning.MagnitudePruningParamsScorer,
        "movement": pruning.MovementPruningParamsScorer,
        "obs": lambda w: obs.OBSPruningParamsScorer(w, steps, 1e-2, 16, "unstructured"),
        "mfac": lambda w: pruning.MFACPruningParamsScorer(w, steps, 1e-2, 2000, 1, ["cpu"]),
    }
    scorer = scorers[score](weights)
    scorer._enabled_grad_buffering = True
    creator = mask_creator.get_mask_creator_default(mask)
    masks = pruning.ModuleParamPruningMask(list(layers), creator, scorer, "weight", **options)
    masks.enabled = True
    dense = [torch.ones_like(weight) for weight in weights]

    def refresh():
        for _ in range(steps):
            scorer.pre_optim_step_update(dense)
        masks.update_param_masks(sparsity)

    def reset():
        masks._param_masks = [mask.clone() for mask in dense]
        scorer._grad_buffer = None
        for weight, values in zip(weights, start, strict=True):
            weight.data.copy_(values)
            weight.grad = torch.randn_like(weight)

    refresh.reset = reset
    return refresh


def by_neural_compressor(layers, sparsity, pattern="1x1", score="magnitude", scope="local"):
    from neural_compressor.compression.pruner.pruners import get_pruner
    from neural_compressor.compression.pruner.utils import process_config
    from neural_compressor.config import WeightPruningConfig

    settings = WeightPruningConfig(
        target_sparsity=sparsity,
        pattern=pattern,
        pruning_type=score,
        pruning_scope=scope,
        end_step=1,
    )
    config, start = process_config(settings)[0], sf.params(layers)
    config["criterion_type"] = score
    pruner = None

    def refresh():
        pruner.criterion.on_before_optimizer_step()
        pruner.criterion.on_step_begin()
        pruner.masks = pruner.pattern.get_masks(pruner.criterion.scores, sparsity, pruner.masks)
        pruner.mask_weights()

    def reset():
        nonlocal pruner
        layers.load_state_dict(start)
        pruner = get_pruner(config, dict(layers.named_children()))

    refresh.reset = reset
    return refresh


def jobs():
    """For each row: the sparsity, our options, and the peers that have it."""
    ml, nc = by_sparseml, by_neural_compressor
    l2 = partial(torch_prune.LnStructured, 0.9, 2)
    second = {"steps": GRADIENTS}
    return {
        "magnitude": (0.9, {}, [torch_prune.L1Unstructured(0.9), ml, nc]),
        "random": (0.9, {"score": S.random()}, [torch_prune.RandomUnstructured(0.9)]),
        "snip": (0.9, {"score": S.snip()}, [partial(nc, score="snip")]),
        "snip_momentum": (0.9, {"score": S.snip_momentum()}, [partial(nc, score="snip_momentum")]),
        "movement": (0.9, {"score": S.movement()}, [partial(ml, score="movement")]),
        "gradient_sensitivity": (0.9, {"score": S.gradient_sensitivity()}, []),
        "fisher": (0.9, {"score": S.fisher()}, []),
        "obs": (0.9, {"score": S.obs(16), **second}, [partial(ml, score="obs", **second)]),
        "mfac": (
            0.9,
            {"score": S.mfac(GRADIENTS), **second},
            [partial(ml, score="mfac", **second)],
        ),
        "global": (
            0.9,
            {"budget": sf.budgets.global_threshold()},
            [partial(ml, global_sparsity=True), partial(nc, scope="global")],
        ),
        "2:4": (
            0.5,
            {"pattern": P.n_of_m(2, 4)},
            [partial(ml, mask="2:4"), partial(nc, pattern="2:4")],
        ),
        "4x1": (
            0.9,
            {"pattern": P.block(4, 1)},
            [partial(ml, mask=[4, 1]), partial(nc, pattern="4x1")],
        ),
        "filters": (0.9, {"pattern": P.filters()}, [l2(dim=0), partial(nc, pattern="1xchannel")]),
        "channels": (0.9, {"pattern": P.channels()}, [l2(dim=1), partial(nc, pattern="channelx1")]),
        "heads": (0.5, {"pattern": P.heads(64)}, [partial(nc, pattern="64xchannel")]),
    }


def run(only=None):
    rows = []
    for name, (sparsity, options, peers) in jobs().items():
        if only and name not in only:
            continue
        make = partial(layers_of, *((2, 768, 768) if "steps" in options else (4, 3072, 768)))
        contenders = {"ours": ours(make(), sparsity, **options)}
        for peer in peers:
            if isinstance(peer, torch_prune.BasePruningMethod):
                contenders["torch"] = by_torch(make(), peer)
            elif importlib.util.find_spec(package := getattr(peer, "func", peer).__name__[3:]):
                contenders[package] = peer(make(), sparsity)
        ms = interleaved(name, contenders, rounds=3)
        mine = ms.pop("ours")
        best = min(ms, key=ms.get, default=None)
        rows.append(
            (name, mine, *((best, ms[best], ms[best] / mine) if best else ("none", "", "")))
        )
    show("one refresh", ("score or pattern", "sparsefn, ms", "fastest peer", "ms", "ratio"), rows)
