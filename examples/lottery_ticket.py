"""Find a lottery ticket, and train it beside the same mask on other initial weights."""

import torch
from tiny_digits import accuracy, model, train, weights

import sparsefn as sf

ROUND, ROUNDS = 200, 8
end = ROUND * ROUNDS

# After each round, prune the trained weights and send the survivors back to where they began.
search = sf.chain(
    sf.adamw(3e-3),
    sf.rewind(lambda name, leaf: True, every=ROUND, end=end),
    sf.prune(
        weights,
        0.96,
        end=end,
        every=ROUND,
        ramp=sf.ramps.exponential(),
        budget=sf.budgets.global_threshold(),
    ),
)
ticket, state = train(search, end)
reshuffled = {
    n: p.flatten()[torch.randperm(p.numel())].view_as(p) for n, p in sf.params(model).items()
}

tx = sf.chain(sf.adamw(3e-3), sf.keep_mask(state["prune"]["mask"]))
print(f"dense:                  {accuracy(train(sf.adamw(3e-3), ROUND)[0]):.1%}")
print(f"ticket, 96% sparse:     {accuracy(train(tx, ROUND, ticket)[0]):.1%}")
print(f"its mask, other values: {accuracy(train(tx, ROUND, reshuffled)[0]):.1%}")
