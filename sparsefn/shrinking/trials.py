"""Running a smaller model against the masked one, and finding the groups that make them differ."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.masks import apply_mask, intersect_masks
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import describe_mismatch
from sparsefn.models import runner
from sparsefn.models.batches import call_of
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import output_tensors
from sparsefn.pruning.channels import Coupled
from sparsefn.shrinking.configs import NO_DIGITS
from sparsefn.shrinking.cutting import cut_channels, runnable

_FOR_REUSE = ("encoder_last_hidden_state", "image_hidden_states", "image_outputs")


@dataclass(frozen=True)
class Trial:
    """A model on `leaves`, in which all but the `kept` units of some groups are zero.

    Attributes:
        compares: if not, a smaller model only has to run.
    """

    model: nn.Module
    leaves: Leaves
    example: Any
    groups: Mapping[str, Coupled]
    kept: Mapping[str, Tensor]
    compares: bool = True

    def culprits(self, names: Sequence[str]) -> dict[str, str]:
        """Those of the named groups that cannot be cut, each with what goes wrong. It bisects."""
        cut = {self.groups[name]: self.kept[name] for name in names}
        if not cut or not (problem := self.difference(cut_channels(self.model, self.leaves, cut))):
            return {}
        if len(names) == 1:
            return {names[0]: problem}
        # Layers of one kind tend to fail together, so they are kept together.
        names, half = sorted(names, key=lambda name: name.translate(NO_DIGITS)), len(names) // 2
        return self.culprits(names[:half]) | self.culprits(names[half:])

    def difference(self, narrow: nn.Module) -> str | None:
        """Describes how the output of `narrow` differs from the masked model's, or gives None."""
        expected = self._expected if self.compares else None
        try:
            found = outputs_on(narrow, {}, self.example)
        except Exception as error:  # the model's own code may check a size in any way
            return str(error).partition("\n")[0][:100] or type(error).__name__
        return None if expected is None else difference(found, expected)

    @functools.cached_property
    def _expected(self) -> Leaves:
        expected = outputs_on(self.model, self.leaves, self.example)
        if all(x.numel() and x.isnan().all() for x in expected.values()):
            raise ValueError(
                "the model's output on the example is all NaN, so a smaller model cannot be checked "
                "against it. Give sf.channels a batch of real data."
            )
        return expected


def outputs_on(module: nn.Module, leaves: Leaves, example: Any) -> Leaves:
    # Not by a Runner, whose own attention lacks the checks of sizes that torch's makes.
    args, kwargs = runner.copy_call(call_of(module, example))
    # Any function mode turns off torch's fused encoder, which gives other values at padded positions.
    with torch.overrides.BaseTorchFunctionMode():
        out, _ = run_in_eval_mode(module, lambda: runner.call(module, leaves, {}, *args, **kwargs))
    return results_of(out)


def results_of(out: Any) -> Leaves:
    """The tensors that must keep their shapes. Beside logits, an encoder's state is there for reuse."""
    found = output_tensors(out)
    if "logits" in found:
        return {name: x for name, x in found.items() if not name.startswith(_FOR_REUSE)}
    return found


def unremovable(
    model: nn.Module, example: Any, groups: Mapping[str, Coupled], doubtful: Collection[str]
) -> dict[str, str]:
    """The groups whose size the model hard-codes, each with the reason.

    The model must run without about half of each group, and compute the same for the `doubtful`.
    """
    kept = {
        name: runnable(model, group, _about_half(group, at))
        for at, (name, group) in enumerate(groups.items())
    }
    leaves = {n: x.detach() for n, x in (*model.named_parameters(), *model.named_buffers())}
    masks: Leaves = {}
    for name in doubtful:
        masks = intersect_masks(masks, groups[name].spread(kept[name]))
    masked = {
        n: apply_mask(leaves[n], mask.to(leaves[n].device).expand(leaves[n].shape))
        for n, mask in masks.items()
    }
    found = Trial(model, leaves | masked, example, groups, kept).culprits(list(doubtful))
    others = [name for name in groups if name not in doubtful]
    found |= Trial(model, leaves, example, groups, kept, compares=False).culprits(others)
    return {name: f"the model's code fixes their number ({why})" for name, why in found.items()}


def _about_half(group: Coupled, variant: int) -> Tensor:
    """Keeps a number that has no factor in common with the whole, and another for the next group."""
    whole = group.number
    counts = [n for n in range(whole // 2, whole) if math.gcd(n, whole) == 1][:3]
    return torch.arange(whole) < counts[variant % len(counts)]


def difference(found: Leaves, expected: Leaves) -> str | None:
    """Describes how two outputs differ by more than rounding, or gives None."""
    if describe_mismatch(found, expected):
        return "its output has another shape"
    has_floats = any(wanted.is_floating_point() for wanted in expected.values())
    picked = {len(x) for x in expected.values() if x.ndim == 1 and not x.is_floating_point()}
    for name, wanted in expected.items():
        if wanted.is_floating_point():
            ours, theirs = (x.cpu().double().nan_to_num(0, 0, 0) for x in (found[name], wanted))
            rough = wanted.itemsize < 4 or wanted.is_cuda  # where convolutions default to TF32
            tolerance = 0.05 if rough else 1e-3
            differs = bool((ours - theirs).norm() > tolerance * theirs.norm() + 1e-6)
            if differs and wanted.ndim > 1 and len(wanted) in picked:
                differs = not _same_rows(ours.flatten(1), theirs.flatten(1), tolerance)
        else:  # such as predicted classes, of which rounding may flip a few
            differs = bool((found[name] != wanted).sum() > 0.05 * wanted.numel())
        # Scores with ties may order their indices differently, so those count only on their own.
        if differs and (wanted.is_floating_point() or not has_floats):
            return "its output differs"
    return None


def _same_rows(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """A detector sorts its boxes by score, and rounding reorders those that nearly tie."""
    distances = torch.cdist(wanted, found).amin(1)
    return bool((distances <= tolerance * wanted.norm(dim=1)).double().mean() >= 0.9)
