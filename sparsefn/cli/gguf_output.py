"""The GGUF file that `sparsefn compress` is asked for: its plan, the types of its tensors, its writing."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsefn.base.table import Table
from sparsefn.cli.flags import Flags
from sparsefn.cli.language_model import Source
from sparsefn.export.gguf.file import write_gguf
from sparsefn.export.gguf.plan import FilePlan, plan_file
from sparsefn.export.gguf.tensors import type_table
from sparsefn.export.layer_table import require_support
from sparsefn.formats.gguf import TYPES
from sparsefn.models.layer_patterns import LayerIndex
from sparsefn.oneshot.calibration import Calibration
from sparsefn.recipes.recipe import Recipe
from sparsefn.storage.files import load, save
from sparsefn.tuning.gguf_types import Choices, choices_for, chosen_types, scheme_named
from sparsefn.tuning.options import Option, recipe_for


@dataclass(frozen=True)
class GgufOutput:
    """What is known of the file before any long work.

    Attributes:
        floats: the type of the matrices that are not quantized. None is their own.
        choices: None if a recipe says what is done.
        reasons: why each matrix that stays in float does so.
    """

    source: Source
    template: Path | None
    plan: FilePlan
    floats: str | None
    scheme: str | None
    choices: Choices | None
    reasons: Mapping[str, str]

    @staticmethod
    def of(source: Source, asked: Flags, template: Path | None, has_recipe: bool) -> GgufOutput:
        """Raises if llama.cpp would not run the model, or no file has the size that is asked for."""
        tokenizer = None if template else source.tokenizer  # a template has its own
        plan = plan_file(source.empty, tokenizer, template, source.leaves)
        floats = "F16" if source.empty.dtype == torch.float32 else None
        reasons, choices = _kept_in_float(source.empty, plan, asked.ignored()), None
        scheme = asked.scheme and scheme_named(asked.scheme)
        if not has_recipe:
            names = [name for name in plan.matrices if name not in reasons]
            if not names:
                causes = "; or ".join(dict.fromkeys(reasons[name] for name in plan.matrices))
                raise ValueError(f"no matrix of {source.name} can be quantized, as {causes}.")
            choices = choices_for(plan, names, floats, scheme, asked.size_in_bytes())
            plain = f"llama.cpp's {scheme} leaves it in float too"
            reasons |= {name: plain for name in names if name not in choices.offers}
        notes = {name: f"in float: {reason}" for name, reason in reasons.items()}
        return GgufOutput(source, template, plan, floats, scheme, choices, notes)

    def smallest_recipe(self) -> Recipe:
        """It stands in for the real one until there is text to choose by."""
        assert self.choices is not None
        return _recipe({name: kinds[0] for name, kinds in self.choices.offers.items()})

    def chosen_recipe(self, data: Calibration, solves: bool, work: Path | None) -> Recipe:
        """The choice is kept in `work`, as a resumed run needs the very same one."""
        assert self.choices is not None
        if work is not None and (work / "types.safetensors").is_file():
            return _recipe(load(work / "types.safetensors"))
        types = chosen_types(self.plan, self.choices, data, solves)
        if work is not None:
            save(work / "types.safetensors", types)
        return _recipe(types)

    def require_held(self, model: Any, leaves: Mapping[str, Any]) -> None:
        """Raises unless the file can hold leaves like these."""
        require_support("a GGUF file", type_table(self.plan, model, leaves, self.floats))

    def write(
        self,
        model: Any,
        leaves: Mapping[str, Any],
        out: Path,
        overwrite: bool,
        inputs: Iterable[Path],
    ) -> Table:
        """Returns the export's table, whose summary also counts the weights of each type."""
        written = write_gguf(
            model,
            leaves,
            out,
            tokenizer=None if self.template else self.source.tokenizer,
            template=self.template,
            floats=self.floats,
            overwrite=overwrite,
            inputs=inputs,
            originals=self.source.leaves,
            file_type=self.scheme,
        )
        types = dict(collections.Counter(written.column("kernel").values()).most_common())
        return Table(written, "", {**written.summary, "loads_in": "llama.cpp", "types": types})


def _recipe(types: Mapping[str, str]) -> Recipe:
    return recipe_for({name: Option(0.0, TYPES[kind]) for name, kind in types.items()}, set(), None)


def _kept_in_float(model: Any, plan: FilePlan, ignore: list[str]) -> dict[str, str]:
    index = LayerIndex(model)
    ignored = set[torch.Tensor]().union(*map(index.matched, ignore))
    reasons = {}
    for name, leaf in model.named_parameters():
        if name not in plan.tensors_of:
            reasons[name] = "text alone does not reach it, so the file leaves it out"
        elif (matrix := plan.matrices.get(name)) is None:
            reasons[name] = "llama.cpp takes it only in float"
        elif matrix.is_router:
            reasons[name] = "it is a router"
        elif leaf in ignored:
            reasons[name] = "it is ignored"
        elif matrix.shape[-1] % 32:
            reasons[name] = "its rows are no multiple of 32 long"
    taken = {model.get_parameter(name) for name in plan.matrices if name not in reasons}
    if problem := index.misspelling(ignore, taken, "compressed"):
        raise ValueError(f"in ignore, {problem}")
    return reasons
