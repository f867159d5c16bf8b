"""Every public transform, as the contract suite runs it. A new one is added here."""

import copy

import torch
from hypothesis import assume
from hypothesis import strategies as st

import sparsefn as sf
from sparsefn.core.link import SET
from tests.contract import custom_links as custom
from tests.support import INT4, INT8, MODEL

STEPS = 6  # every schedule below has finished by then
W, ANY = "*weight", lambda name, leaf: True
RAMP = {"start": 1, "end": 5, "every": 3}
UINT3 = sf.formats.integer(3, symmetric=False, group=3)

ADAMW, P, S = sf.adamw(sf.schedules.warmup(0.02, 2)), sf.patterns, sf.scores

GATES = {
    "accumulate": sf.accumulate(2),
    "skip_nonfinite": sf.skip_nonfinite(),
    "scale_loss": sf.scale_loss(16.0, every=3),
}
GRADIENT = {
    "clip_by_global_norm": sf.clip_by_global_norm(0.5),
    "clip_by_unit_norm": sf.clip_by_unit_norm(0.05),
    "normalize_gradients": sf.chain(sf.normalize_gradients(), sf.clip_by_global_norm(0.5)),
    "group_lasso": sf.group_lasso(W, 0.01),
    "activation_penalty": sf.activation_penalty(W, 0.01, "hoyer", at=("inputs", "outputs")),
    "custom gradient": custom.squashing("any"),
    "custom loss": custom.reshaping_the_loss(),
    "custom loss during": sf.during(custom.reshaping_the_loss(), 1, 4),
    "custom loss by_leaf": sf.by_leaf({W: custom.reshaping_the_loss(), ANY: sf.chain()}),
    "custom offloaded": sf.offload(
        sf.chain(custom.reshaping_the_loss(), custom.squashing("gradient"))
    ),
    "during": sf.during(sf.chain(sf.group_lasso(W, 0.01), sf.clip_by_global_norm(0.1)), 1, 4),
}
OPTIMIZERS = {
    "sgd": sf.sgd(0.1),
    "sgd nesterov": sf.sgd(sf.schedules.cosine(0.1, 20), 0.9, nesterov=True, weight_decay=0.01),
    "adamw": ADAMW,
    "adam": sf.adam(0.02, weight_decay={"*bias": 0.0, "*": 0.1}, stochastic_rounding=True),
    "by_leaf": sf.by_leaf({W: ADAMW, ANY: sf.sgd(0.1)}),
    "during otherwise": sf.during(ADAMW, 0, 3, otherwise=sf.sgd(0.1, 0.9)),
    "offload": sf.offload(ADAMW),
}
EDITS = {
    "freeze": sf.freeze(W, 1, 3),
    "assign": sf.assign(W, sf.schedules.linear(0.1, 0.2, 2), 4, 5),
    "custom edit": custom.squashing("weights"),
    "custom edit during": sf.during(custom.squashing("weights"), 1, 4),
    "powerpropagation": sf.powerpropagation(W, 1.5, start=1, end=5),
    "rewind": sf.rewind(W, every=2, end=4, to=1),
}
PRUNERS = {
    "prune at once": sf.prune(W, 0.3),
    "prune gradually": sf.prune(W, 0.8, **RAMP),
    "prune 2:4": sf.prune(W, 0.5, **RAMP, pattern=P.n_of_m(2, 4), budget=sf.budgets.erk()),
    "prune blocks": sf.prune(W, 0.5, start=2, pattern=P.block(4, 1, multiple=2)),
    "prune filters globally": sf.prune(
        W, 0.4, **RAMP, pattern=P.filters(), budget=sf.budgets.global_threshold()
    ),
    "prune globally": sf.prune(W, 0.7, **RAMP, budget=sf.budgets.global_threshold(cap=0.9)),
    "prune at random": sf.prune(W, 0.6, **RAMP, score=S.random(), budget=sf.budgets.erk()),
    "prune and release": sf.prune(W, 0.6, start=1, release=4, behind="last"),
    "keep_zeros": sf.keep_zeros(W, 0.1),
    "sparse_evolution": sf.sparse_evolution(W, 0.5, every=2, end=5),
    "acdc": sf.acdc(W, 0.5, every=1, end=5, behind="initial"),
    "straight_through": sf.straight_through(W, 0.5, end=5, decay=0.01, pattern=P.n_of_m(2, 4)),
    "top_kast": sf.top_kast(W, 0.7, backward=0.4, end=5, every=2, strength=0.01),
    "rigl": sf.rigl(W, 0.7, every=2, end=5),
}
# These need gradients to choose a mask, so `oneshot` refuses them.
SCORED = {
    f"score {name}": sf.prune(W, 0.6, **RAMP, score=getattr(S, name)())
    for name in sf.available("scores")
    if getattr(S, name)().needs_gradients
}
# These know the leaves of the small model, so they cannot go on generated trees.
NAMED = {
    "keep_mask": sf.keep_mask({"fc1.weight": torch.arange(8) % 2}),
    "prune together": sf.prune(
        W, 0.5, **RAMP, pattern={"fc1.*": P.heads(2), "*": P.heads(2, inputs=True)}, together=[W]
    ),
}
_KEPT = sf.chain(
    sf.prune("fc1.*", 0.5), sf.quantize("fc1.*", INT4, activations=INT8, dynamic="token")
)
NAMED |= {
    "keep_compression": sf.keep_compression(
        sf.finalize(_KEPT, *sf.oneshot(_KEPT, sf.params(MODEL)))
    ),
    "custom pruner": custom.pruning_small_weights(),
    "custom release": custom.releasing_a_mask(),
    "custom view": custom.learning_a_gain(),
    "custom watcher": sf.chain(PRUNERS["prune gradually"], custom.watching("penalty")),
    "custom watcher during": sf.chain(
        PRUNERS["prune gradually"], sf.quantize(W, INT4), sf.during(custom.watching("penalty"), 1)
    ),
}
ADAPTERS = {"lora": sf.lora(W, 2, also_train="*bias")}
SPARSE_ACTIVATIONS = {
    "threshold_activations": sf.threshold_activations(W, 0.2, start=2),
    "prune_activations": sf.prune_activations(W, 0.25, **RAMP),
}
F, UINT8 = sf.formats, sf.formats.integer(8, symmetric=False)
QUANTIZERS = {
    "quantize": sf.quantize(W, INT8),
    "quantize groups": sf.quantize(W, UINT3, start=2),
    "quantize activations": sf.quantize(W, INT4, activations=UINT8),
    "quantize and freeze": sf.quantize(W, F.ternary(), activations=F.fp8(), start=1, freeze=3),
    "quantize on average": sf.quantize(
        W,
        F.integer(4, symmetric=False, power_of_two=True),
        activations=INT8,
        scales=sf.scales.moving_average(0.3),
    ),
    "quantize by percentile": sf.quantize(
        W, F.nf4(group=6), activations=UINT8, scales=sf.scales.percentile(90)
    ),
    "quantize by learning": sf.quantize(
        W, INT4, activations=UINT8, scales=sf.scales.learned(), start=1, freeze=5
    ),
    "quantize dynamically": sf.quantize(W, F.mxfp4(), activations=INT8, dynamic="token"),
    "quantize to nvfp4": sf.quantize(W, F.nvfp4(), activations=F.nvfp4()),
    "quantize outputs": sf.quantize_activations(W, UINT8, at=("inputs", "outputs")),
}

# Alone, a pruner or a quantizer would add raw gradients to the weights, so each gets an optimizer.
AVERAGE = {"average": sf.average(0.5)}
LINKS = GATES | GRADIENT | OPTIMIZERS | EDITS | PRUNERS | SCORED | NAMED | ADAPTERS
LINKS |= SPARSE_ACTIVATIONS | QUANTIZERS | AVERAGE
COMPRESS = sf.chain(PRUNERS["prune at once"], QUANTIZERS["quantize activations"])
CHAINS = {
    **OPTIMIZERS,
    **{name: sf.chain(link, ADAMW, COMPRESS) for name, link in GATES.items()},
    **{name: sf.chain(link, OPTIMIZERS["sgd"]) for name, link in GRADIENT.items()},
    **{
        n: sf.chain(ADAMW, link)
        for n, link in {
            **EDITS,
            **PRUNERS,
            **SCORED,
            **NAMED,
            **SPARSE_ACTIVATIONS,
            **QUANTIZERS,
        }.items()
    },
    "lora": sf.chain(
        GATES["accumulate"],
        ADAMW,
        PRUNERS["prune at once"],
        ADAPTERS["lora"],
        QUANTIZERS["quantize"],
    ),
    "average": sf.chain(ADAMW, PRUNERS["prune gradually"], AVERAGE["average"]),
}
CHAINS["custom watcher ahead"] = sf.chain(custom.watching("gradient"), ADAMW, COMPRESS)

# These hook the module while it runs, so they are never one graph.
TEACHER = copy.deepcopy(MODEL)
torch.nn.init.eye_(TEACHER.fc2.weight)
TEACHER.register_forward_pre_hook(lambda _, args: args[0].float())  # one law trains in float64
HOOKING = {
    "distill": sf.chain(ADAMW, sf.distill(MODEL, TEACHER, start=1, end=5), COMPRESS),
    "distill layers": sf.chain(ADAMW, sf.distill(MODEL, TEACHER, layers="fc2")),
    "skip_layers": sf.chain(ADAMW, COMPRESS, sf.skip_layers(MODEL, "act", start=2, end=4)),
}
# By its nature the first cannot meet law 4, and the second needs a model with BatchNorm.
# tests/optim/test_torchopt.py and tests/quantization/test_folding.py hold them to the laws.
EXEMPT = ["from_torchopt", "fold_batch_norm"]


@st.composite
def chains(draw, forward=True):
    def some(links, least, most):
        usable = [
            n for n, tx in links.items() if forward or not any(k.probes for k in tx.links.values())
        ]
        chosen = draw(st.lists(st.sampled_from(usable), min_size=least, max_size=most))
        return [links[name] for name in chosen]

    pruners = some(PRUNERS, 0, 2)
    # Adapters freeze the weights whose gradients RigL reads.
    adapters = some(ADAPTERS, 0, 1) if forward and PRUNERS["rigl"] not in pruners else []
    tx = sf.chain(
        *some({name: gate for name, gate in GATES.items() if name != "accumulate"}, 0, 1),
        *some(GRADIENT, 0, 1),
        *some(OPTIMIZERS, 1, 1),
        *some({name: edit for name, edit in EDITS.items() if name != "assign"}, 0, 1),
        *pruners,
        *adapters,
        *(some(SPARSE_ACTIVATIONS, 0, 1) if forward else ()),
        *some(QUANTIZERS, 0, 1),
        *some(AVERAGE, 0, 0 if adapters else 1),
    )
    claims = [link.claims(state) for link, state in _first_states(tx) if link.claims]
    assume(sum(claim.get("fc1.weight") == SET for claim in claims) < 2)  # `init` refuses those
    return tx


def _first_states(tx):
    params = sf.params(MODEL)
    return [
        (k, k.call("init", params, seed=0, step=0, trainable=params, survey=None))
        for k in tx.links.values()
        if k.stage in ("weights", "prune")
    ]
