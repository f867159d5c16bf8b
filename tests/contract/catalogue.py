"""Every public transform, as the contract suite runs it. A new one is added here."""

from hypothesis import strategies as st

import sparsefn as sf
from tests.support import INT4, INT8

STEPS = 6  # every schedule below has finished by then
W = "*weight"
RAMP = {"start": 1, "end": 5, "every": 3}
UINT3 = sf.formats.integer(3, symmetric=False, group=3)

GRADIENT = {"clip_by_global_norm": sf.clip_by_global_norm(0.5)}
OPTIMIZERS = {
    "sgd": sf.sgd(0.1),
    "sgd nesterov": sf.sgd(sf.schedules.cosine(0.1, 20), 0.9, nesterov=True, weight_decay=0.01),
    "adamw": sf.adamw(sf.schedules.warmup(0.02, 2)),
}
PRUNERS = {
    "prune at once": sf.prune(W, 0.3),
    "prune gradually": sf.prune(W, 0.8, **RAMP),
    "prune 2:4": sf.prune(W, 0.5, **RAMP, pattern=sf.patterns.n_of_m(2, 4)),
    "prune blocks": sf.prune(W, 0.5, start=2, pattern=sf.patterns.block(4, 1)),
    "prune filters globally": sf.prune(
        W, 0.4, **RAMP, pattern=sf.patterns.filters(), budget=sf.budgets.global_threshold()
    ),
    "prune globally": sf.prune(W, 0.7, **RAMP, budget=sf.budgets.global_threshold(cap=0.9)),
}
QUANTIZERS = {
    "quantize": sf.quantize(W, INT8),
    "quantize groups": sf.quantize(W, UINT3, start=2),
    "quantize activations": sf.quantize(
        W, INT4, activations=sf.formats.integer(8, symmetric=False)
    ),
}

# Alone, a pruner or a quantizer would add raw gradients to the weights, so each gets an optimizer.
CHAINS = {
    **OPTIMIZERS,
    **{name: sf.chain(link, OPTIMIZERS["sgd"]) for name, link in GRADIENT.items()},
    **{
        name: sf.chain(OPTIMIZERS["adamw"], link)
        for name, link in {**PRUNERS, **QUANTIZERS}.items()
    },
}


@st.composite
def chains(draw, activations=True):
    def some(links, least, most):
        names = [name for name in links if activations or "activations" not in name]
        chosen = draw(st.lists(st.sampled_from(names), min_size=least, max_size=most))
        return [links[name] for name in chosen]

    return sf.chain(
        *some(GRADIENT, 0, 1),
        *some(OPTIMIZERS, 1, 1),
        *some(PRUNERS, 0, 2),
        *some(QUANTIZERS, 0, 1),
    )
