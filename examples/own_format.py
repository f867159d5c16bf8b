"""Write a number format: two bits with no zero level, scaled by each group's root mean square."""

import tempfile
from pathlib import Path

from tiny_digits import accuracy, model, train, weights, x_train

import sparsefn as sf


class LloydMax(sf.formats.Codebook):
    def span(self, values, axes):
        kept = (values != 0).sum(axes, keepdim=True).clamp(min=1)  # pruned weights do not count
        rms = (values.float().square().sum(axes, keepdim=True) / kept).sqrt()
        return rms * self.table[0], rms * self.table[-1]


# The four levels with the least squared error for a standard normal distribution.
lloyd_max = LloydMax([-1.510, -0.453, 0.453, 1.510], group=32)
trained, _ = train(sf.adamw(5e-3), 300)
print(f"float: {accuracy(trained):.1%}")

for format in (sf.formats.integer(2, group=32), lloyd_max):
    tx = sf.chain(sf.prune(weights, 0.5), sf.quantize(weights, format))
    solved = sf.finalize(tx, *sf.oneshot(tx, trained, model=model, batches=[x_train]))

    tx = sf.chain(sf.adamw(1e-3), sf.prune(weights, 0.5), sf.quantize(weights, format))
    tuned = sf.finalize(tx, *train(tx, 200, trained))
    with tempfile.TemporaryDirectory() as folder:
        sf.save(Path(folder, "small.safetensors"), tuned)
        loaded = sf.load(Path(folder, "small.safetensors"))  # which needs none of the code above

    one_shot, after_training = accuracy(sf.dense(solved)), accuracy(sf.dense(loaded))
    print(f"{format.name}, half pruned: {one_shot:.1%} in one shot, {after_training:.1%} trained")
