"""A recipe in our own format: checking it, writing it, and building its chain."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor, nn

from sparsefn.base.outputs import replacing_file
from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import require_count, require_within
from sparsefn.core.link import Link, Stage, count_step, start_count
from sparsefn.core.traits import HostSettings, Traits
from sparsefn.core.transform import Transform, chain, from_links
from sparsefn.formats.compressed import Compressed
from sparsefn.optim.routing import during
from sparsefn.optim.rules import adamw
from sparsefn.recipes import rates
from sparsefn.recipes.arithmetic import OURS, Undefined, Variables
from sparsefn.recipes.calls import Builder
from sparsefn.recipes.documents import (
    RecipeError,
    dump,
    holding,
    line_of,
    located,
    plain,
    require_keys,
    unknown,
)
from sparsefn.recipes.vocabulary import KINDS
from sparsefn.solving.solvers import Solver
from sparsefn.storage.shards import RECIPE

VERSION = 1
STAGE_KEYS = (
    "name",
    "unit",
    "alongside",
    "length",
    "learning_rate",
    "weight_decay",
    "solver",
    "chain",
)
TOP_KEYS = ("sparsefn", "variables", "optimizer", "stages")
_RATES = {"lr": "learning_rate", "weight_decay": "weight_decay"}
_ORDER = get_args(Stage)
_ANY_EPOCH = 1000  # steps, to check a recipe with


class Built(NamedTuple):
    """A recipe's parts, in steps."""

    links: list[Link]
    settings: dict[str, rates.ByGroup]
    steps: int


class Recipe:
    """A checked recipe. `sf.recipes.load` makes one.

    Attributes:
        data: what the YAML holds, with its expressions as they were written.
    """

    def __init__(self, data: Mapping[str, Any], text: str | None = None) -> None:
        require_keys(data, TOP_KEYS if "stages" in data else (*TOP_KEYS, *STAGE_KEYS), "a recipe")
        if data.get("sparsefn", VERSION) != VERSION:
            raise RecipeError(
                f"its version is {str(data['sparsefn'])[:20]!r}. Write the number {VERSION}, or for a "
                "later one upgrade sparsefn.",
                line_of(data, "sparsefn"),
            )
        self.data, self._text = data, text
        if not isinstance(self.variables, dict):
            raise RecipeError(
                "variables must be a mapping from names to values", line_of(data, "variables")
            )
        with (
            contextlib.suppress(Undefined)
            if None in self.variables.values()
            else contextlib.nullcontext()
        ):
            self._check()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and plain(self.data) == plain(other.data)

    def __repr__(self) -> str:
        return self.to_yaml()

    @property
    def variables(self) -> dict[str, Any]:
        """One whose value is None must be given when the recipe is loaded."""
        return self.data.get("variables") or {}

    @property
    def stages(self) -> list[str]:
        return [str(stage.get("name", at)) for at, stage in enumerate(stages_of(self.data))]

    @property
    def solver(self) -> Solver | None:
        """For `sf.oneshot`, if the recipe names one. Of several, each stage's own is in `stage(name)`."""
        found: Solver | None = None
        for stage in stages_of(self._resolved()):
            if stage.get("solver") is not None:
                solver = Builder("steps", None).call(
                    "solver", stage["solver"], line_of(stage, "solver")
                )
                found = (
                    found if found and found.chooses_masks and not solver.chooses_masks else solver
                )
        return found

    def stage(self, name: str) -> Recipe:
        """That stage alone, as a recipe."""
        if name not in self.stages:
            raise unknown("stage", name, self.stages, None)
        shared = {key: self.data[key] for key in TOP_KEYS if key in self.data}
        return Recipe({**shared, "stages": [stages_of(self.data)[self.stages.index(name)]]})

    def steps(self, steps_per_epoch: int | None = None) -> int:
        """The number of updates in all stages."""
        return self.parts(None, steps_per_epoch).steps

    def to_yaml(self) -> str:
        return self._text or dump({"sparsefn": VERSION, **self.data})

    def save(self, path: str | os.PathLike[str]) -> None:
        """To a file, or into a folder as sparsefn.yaml."""
        with replacing_file(Path(path, RECIPE) if Path(path).is_dir() else Path(path)) as draft:
            draft.write_text(self.to_yaml(), "utf-8")

    def build(
        self,
        model: nn.Module,
        steps_per_epoch: int | None = None,
        *,
        optimizer: Callable[..., Transform] | Literal[False] | None = None,
        learning_rate: Number | Schedule = 1e-3,
        teacher: nn.Module | Literal[False] | None = None,
        param_groups: Sequence[Selector] | None = None,
        example: Any = None,
        start_epoch: float = 0,
        schedules: bool = True,
    ) -> Transform:
        """The chain, for `sf.make_step`, `sf.oneshot` or `sf.attach`.

        Args:
            optimizer: such as `sf.sgd`, or False for none. By default the recipe's, else `sf.adamw`
                unless every stage has a solver. `sf.attach` uses its own in any case.
            learning_rate: it holds wherever the recipe sets none.
            teacher: for the recipe's distillation. False skips that.
            param_groups: the leaves that the recipe's group numbers stand for.
            example: one batch, for `channels` and `fold_batch_norm`.
            start_epoch: the run begins as if this much of it were done.
            schedules: False ignores the recipe's learning rates and weight decays.
        """
        if steps_per_epoch is not None:
            require_count("steps_per_epoch", steps_per_epoch, least=1)
        require_within("start_epoch", start_epoch, 0)
        links, settings, _ = self.parts(model, steps_per_epoch, teacher=teacher, example=example)
        settings = settings if schedules else {}
        make = self._optimizer() if optimizer is None else optimizer
        if isinstance(make, Transform):
            raise TypeError(
                "optimizer is the function, such as sf.sgd or functools.partial(sf.sgd, momentum=0.9)"
            )
        own: Mapping[str, Link] = {}
        if make:
            params: Leaves = dict(model.named_parameters())
            own = rates.optimizer_for(make, learning_rate, settings, params, param_groups).links
        clock = self._clock(HostSettings(settings, next(iter(own), None)))
        links = sorted([*links, *own.values(), clock], key=lambda link: _ORDER.index(link.stage))
        first = Builder("epochs", steps_per_epoch).steps(start_epoch)
        return chain(*(from_links({link.name: _starting_at(link, first)}) for link in links))

    def parts(self, model: nn.Module | None, steps_per_epoch: int | None, **supplied: Any) -> Built:
        """With no model, its links select every leaf."""
        links: list[Link] = []
        settings: dict[str, list[tuple[int, Any]]] = {key: [] for key in _RATES}
        offset = end = 0
        stages = stages_of(self._resolved())
        for at, stage in enumerate(stages):
            offset = offset if stage.get("alongside") else end
            builder = Builder(stage.get("unit", "steps"), steps_per_epoch, model, supplied, offset)
            own = [builder.link(node, line_of(stage, "chain")) for node in stage.get("chain") or ()]
            with located(line_of(stage, "length"), "length"):
                length = (
                    builder.latest
                    if stage.get("length") is None
                    else builder.steps(stage["length"])
                )
                require_count("length", length)
            end = max(end, offset + length)
            ends = at + 1 < len(stages) and not stages[at + 1].get("alongside")
            links += _confined(own, offset, end if ends else None)
            for key, name in _RATES.items():
                with located(line_of(stage, name), name):
                    found = builder.choice("schedule", stage.get(name), line_of(stage, name))
                    for value in () if found is None else setting_values(found):
                        require_within(name, 0 if value is None else value, 0)
                settings[key].append((offset, found))
        merged = {key: rates.across_stages(given) for key, given in settings.items()}
        return Built(links, {key: by_group for key, by_group in merged.items() if by_group}, end)

    def _resolved(self) -> Any:
        given = {name: value for name, value in self.variables.items() if value is not None}
        variables = Variables(holding(self.variables, given), OURS)
        return variables.resolve(holding(self.data, {**self.data, "variables": None}))

    def _check(self) -> None:
        with located(line_of(self.data), "the recipe"):
            for stage in stages_of(self.data):  # even if a variable is still to be given
                for node in stage.get("chain") or ():
                    if not str(node).startswith("="):
                        Builder("steps", None).parts("link", node, line_of(stage, "chain"))
            self.parts(None, _ANY_EPOCH)
            if make := self._optimizer():
                make(0.0)
            self.solver  # noqa: B018

    def _optimizer(self) -> Callable[..., Transform] | None:
        data = self._resolved()
        if data.get("optimizer") is None:
            return None if all(stage.get("solver") for stage in stages_of(data)) else adamw
        builder, line = Builder("steps", None), line_of(data, "optimizer")
        name, settings, _ = builder.parts("optimizer", data["optimizer"], line)
        if "learning_rate" in settings:
            raise RecipeError("learning_rate belongs to a stage, beside its chain", line)
        return functools.partial(KINDS["optimizer"][name], **plain(settings))

    def _clock(self, hosted: HostSettings) -> Link:
        """The link that counts updates for a host's optimizer, and signs what is shipped."""
        text = self.to_yaml()

        def finalize(leaves: dict[str, Compressed], state: Any, partial: bool) -> dict[str, Any]:
            return {name: replace(leaf, recipe=text) for name, leaf in leaves.items()}

        return Link(
            start_count,
            count_step,
            "recipe",
            "penalty",
            finalize=finalize,
            traits=Traits(passes_updates=True, host=hosted),
        )


def join(*recipes: Recipe) -> Recipe:
    """One recipe after another. Variables that two of them give different values are worked out."""
    pairs = [item for recipe in recipes for item in plain(recipe.variables).items()]
    variables = dict(pairs)
    clash = any(variables[name] != value for name, value in pairs)
    sources = [plain(recipe._resolved() if clash else recipe.data) for recipe in recipes]
    stages = [
        {key: value for key, value in stage.items() if at or key != "alongside"}
        for data in sources
        for at, stage in enumerate(stages_of(data))
    ]
    shared = {"variables": None if clash else variables}
    shared["optimizer"] = next(
        (data["optimizer"] for data in sources if data.get("optimizer")), None
    )
    return Recipe({"sparsefn": VERSION, **{k: v for k, v in shared.items() if v}, "stages": stages})


def stages_of(data: Any) -> list[Any]:
    own = holding(data, {key: data[key] for key in data if key in STAGE_KEYS})
    stages = data.get("stages", [own])
    if not isinstance(stages, list) or not stages:
        raise RecipeError("stages must be a list of one or more stages", line_of(data, "stages"))
    for stage in stages:
        require_keys(stage, STAGE_KEYS, "a stage", line_of(data, "stages"))
        if not isinstance(stage.get("chain") or [], list):
            raise RecipeError(
                "a chain is a list: begin each link with a dash", line_of(stage, "chain")
            )
        if stage.get("unit", "steps") not in ("steps", "epochs"):
            raise unknown("unit", stage["unit"], ("steps", "epochs"), line_of(stage, "unit"))
    return stages


def _confined(chains: list[Transform], start: int, end: int | None) -> Iterator[Link]:
    """A stage's links. Gradient transforms and penalties on weights act only while it lasts."""
    for link in (link for tx in chains for link in tx.links.values()):
        timeless = link.stage == "gradient" or (link.penalty and not link.probes)
        if timeless and (start or end is not None):
            (link,) = during(
                from_links({link.name: _starting_at(link, start)}), start, end
            ).links.values()
        yield link


def _starting_at(link: Link, first: int) -> Link:
    def init(params: Any, step: int | Tensor, **extras: Any) -> Any:
        return link.call("init", params, step=step + first, **extras)

    return replace(link, init=init) if first else link
