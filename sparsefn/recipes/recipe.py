"""A recipe in our own format: checking it, writing it, and building its chain."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor, nn

from sparsefn.base.outputs import FileKind, PathLike, head, is_signed, replacing_file, signed
from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import require_count, require_within
from sparsefn.core import link as protocol
from sparsefn.core.link import Link, count_step, start_count
from sparsefn.core.traits import HostSettings, Traits
from sparsefn.core.transform import Transform, chain, from_links
from sparsefn.formats.compressed import Compressed
from sparsefn.models.batches import require_several
from sparsefn.optim.routing import during
from sparsefn.optim.rules import adamw
from sparsefn.recipes import learning_rates
from sparsefn.recipes.builder import Builder
from sparsefn.recipes.documents import MAX_BYTES, dump, line_of, plain, require_keys, with_items
from sparsefn.recipes.errors import RecipeError, at_line, unknown_name
from sparsefn.recipes.expressions import OURS, UndefinedVariable, Variables
from sparsefn.recipes.signatures import Stage, settings_of, split_call, validate_settings
from sparsefn.recipes.vocabulary import vocabulary_with
from sparsefn.slimming.removal import Removal
from sparsefn.slimming.slim import Slimmed, slim
from sparsefn.solving.solvers import Solver, refit
from sparsefn.storage.shards import RECIPE

VERSION = 1
STAGE_KEYS = tuple(field.name for field in fields(Stage))
TOP_KEYS = ("sparsefn", "variables", "optimizer", "slim", "stages")
_RATES = {"lr": "learning_rate", "weight_decay": "weight_decay"}
_ANY_EPOCH = 1000  # steps, to check a recipe with


class Parts(NamedTuple):
    """A recipe's parts, in steps."""

    links: list[Link]
    settings: dict[str, learning_rates.ByGroup]
    steps: int


class Recipe:
    """A checked recipe: a chain and its schedules, as data. `sf.recipes.load` makes one.

    Args:
        data: a recipe in our format, as dicts and lists.
        text: the YAML that `data` was read from, which `to_yaml` then returns.
        functions: your own functions that the recipe names, as `sf.recipes.load` takes them.
        sources: the files that it was read from, which `save` then protects.

    Attributes:
        data: what the YAML holds, with its expressions as they were written.
        functions: your own functions by name.

    >>> recipe = sf.recipes.load("chain: [prune: {sparsity: 0.5, end: 10}]")
    >>> recipe.steps()
    10
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        text: str | None = None,
        *,
        functions: Mapping[str, Any] | None = None,
        sources: Sequence[Path] = (),
    ) -> None:
        require_keys(data, TOP_KEYS if "stages" in data else (*TOP_KEYS, *STAGE_KEYS), "a recipe")
        version = data.get("sparsefn", VERSION)
        if version != VERSION or version is True:
            raise RecipeError(
                f"its version is {str(version)[:20]!r}. Write the number {VERSION}, or for a "
                "later one upgrade sparsefn.",
                line_of(data, "sparsefn"),
            )
        self.data, self.functions = data, dict(functions or {})
        self._text, self._sources = text, sources
        self._vocabulary = vocabulary_with(self.functions)
        if not isinstance(self.variables, dict):
            raise RecipeError(
                "variables must be a mapping from names to values", line_of(data, "variables")
            )
        # A null variable is given at a later load, which checks the rest.
        pending = [UndefinedVariable] if None in self.variables.values() else []
        with contextlib.suppress(*pending), at_line(line_of(data), "the recipe"):
            self._check()

    def __eq__(self, other: object) -> bool:
        version = {"sparsefn": VERSION}  # which a recipe may leave out
        ours = version | plain(self.data)
        return isinstance(other, Recipe) and ours == version | plain(other.data)

    def __repr__(self) -> str:
        return self.to_yaml()

    @property
    def variables(self) -> dict[str, Any]:
        """The variables by name. One whose value is None must be given to `sf.recipes.load`."""
        return self.data.get("variables") or {}

    @property
    def stages(self) -> list[str]:
        """The names of the stages, in order. A stage with no name goes by its number, from "0"."""
        return [str(stage.get("name", at)) for at, stage in enumerate(stages_of(self.data))]

    @property
    def solver(self) -> Solver | None:
        """The solver to pass to `sf.oneshot`, or None if the recipe names none.

        Of several, it is the last that chooses masks, or else the last. `stage(name).solver` is one
        stage's own.
        """
        solvers: list[Solver] = [
            Builder(self._vocabulary).value(stage.solver, "solver", line_of(node, "solver"))
            for stage, node in self._validated_stages()
            if stage.solver is not None
        ]
        solvers = [solver for solver in solvers if solver.chooses_masks] or solvers
        return solvers[-1] if solvers else None

    @property
    def removal(self) -> Removal | None:
        """The settings under the key `slim`, or None if the recipe removes nothing."""
        if (node := self._resolved().get("slim")) is None:
            return None
        expected, line = settings_of("slim", Removal), line_of(self.data, "slim")
        require_keys(node, expected, "slim", line)
        with at_line(line, "slim"):
            return Removal(**validate_settings(self._vocabulary, expected, node, "slim", line))

    @property
    def has_links(self) -> bool:
        """Whether any stage has a link in its chain."""
        return any(stage.get("chain") for stage in stages_of(self.data))

    def slim(
        self, model: nn.Module, batches: Iterable[Any] | None = None, **options: Any
    ) -> Slimmed[Any]:
        """Removes what the key `slim` says, and then takes the chain to its end in one shot.

        Args:
            model: the trained module.
            batches: calibration data.
            options: other keywords of `sf.slim`, such as `tokenizer`. They go before the recipe's.

        Returns:
            What `sf.slim` does.

        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
        >>> recipe = sf.recipes.load("{slim: {width: 0.5}, chain: [prune: {sparsity: 0.5}]}")
        >>> recipe.slim(model, [torch.randn(64, 4)]).small["0.weight"]
        Compressed((32, 4), torch.float32, 50.0% pruned)
        """
        if (removal := self.removal) is None:
            raise ValueError("this recipe has no key `slim`. Use recipe.build and sf.oneshot.")
        batches = batches if batches is None or isinstance(batches, Sized) else list(batches)
        example = None if batches is None else next(iter(require_several(batches)), None)

        def then(smaller: nn.Module) -> Transform:
            off: dict[str, Any] = {"optimizer": False, "teacher": False}
            return self.build(smaller, 1, example=example, slimmed=True, **off)

        own = {"solver": unless_default(self.solver), "then": then if self.has_links else None}
        return slim(model, batches, **{**asdict(removal), **own, **options})

    def stage(self, name: str) -> Recipe:
        """Takes one stage out.

        Args:
            name: one of `stages`.

        Returns:
            A recipe of that stage alone, with the same variables and optimizer.

        >>> recipe = sf.recipes.load("stages: [{name: warm, length: 5}, {name: main, length: 20}]")
        >>> recipe.stage("main").steps()
        20
        """
        if name not in self.stages:
            raise unknown_name("stage", name, self.stages, None)
        shared = {key: self.data[key] for key in TOP_KEYS if key in self.data}
        stage = stages_of(self.data)[self.stages.index(name)]
        data = {**shared, "stages": [stage]}
        return Recipe(data, functions=self.functions, sources=self._sources)

    def steps(self, steps_per_epoch: int | None = None) -> int:
        """Counts the updates in all stages.

        Args:
            steps_per_epoch: the number of updates in an epoch, if any time is in epochs.

        Returns:
            The number of updates that the training loop should make.

        >>> sf.recipes.load("{unit: epochs, length: 3, chain: []}").steps(100)
        300
        """
        return self.parts(None, steps_per_epoch).steps

    def to_yaml(self) -> str:
        """Writes the recipe in our format.

        Returns:
            The YAML text. A recipe that was read from our format with no overrides keeps its comments.

        >>> sf.recipes.load({"chain": ["keep_zeros"]}).to_yaml()
        'chain: [keep_zeros]\\n'
        """
        return self._text or dump({"sparsefn": VERSION, **self.data})

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes `to_yaml()` to a file, with a last comment that marks it as sparsefn's.

        Args:
            path: a file, or a folder to write sparsefn.yaml into.
            overwrite: replace any file. By default it replaces only a recipe that `save` wrote and
                nobody has edited, and never a file that this recipe was loaded from.

        >>> import tempfile
        >>> recipe = sf.recipes.load("chain: [keep_zeros]")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recipe.save(folder)
        ...     sf.recipes.load(folder) == recipe
        True
        """
        file, text = Path(path, RECIPE) if Path(path).is_dir() else Path(path), self.to_yaml()
        if file.is_file() and head(file, 4 * MAX_BYTES) in (text.encode(), signed(text).encode()):
            return  # it holds this recipe already
        kind = FileKind(
            "a recipe that sparsefn wrote and nobody edited", is_signed, (".yaml", ".yml")
        )
        with replacing_file(file, kind, overwrite=overwrite, inputs=self._sources) as draft:
            draft.write_text(signed(text), "utf-8")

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
        slimmed: bool = False,
    ) -> Transform:
        """Builds the recipe's chain for a model.

        Args:
            model: the module whose weights the recipe selects.
            steps_per_epoch: the number of updates in an epoch, if any time is in epochs.
            optimizer: a function such as `sf.sgd`, or False for none. By default it is the recipe's,
                or else `sf.adamw` unless every stage has a solver. `sf.attach` uses its own.
            learning_rate: it holds wherever the recipe sets none.
            teacher: the model for the recipe's distillation. False skips distillation.
            param_groups: the leaves that the recipe's group numbers stand for.
            example: one batch, for `channels` and `fold_batch_norm`.
            start_epoch: the run begins as if this much of it were done.
            schedules: False ignores the recipe's learning rates and weight decays.
            slimmed: `model` is already without what the key `slim` removes.

        Returns:
            A transform for `sf.make_step`, `sf.oneshot` or `sf.attach`.

        >>> model = torch.nn.Linear(4, 4)
        >>> tx = sf.recipes.load("chain: [prune: {sparsity: 0.5}]").build(model)
        >>> params, state = sf.oneshot(tx, sf.params(model))
        >>> int((params["weight"] == 0).sum())
        8
        """
        require_within("start_epoch", start_epoch, 0)
        if self.data.get("slim") is not None and not slimmed:
            raise ValueError(
                "this recipe first removes parts of the model, which no chain does. Run it with "
                "recipe.slim(model, batches), or pass slimmed=True with the smaller model."
            )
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
            tx = learning_rates.optimizer_for(make, learning_rate, settings, params, param_groups)
            own = tx.links
        clock = self._clock(HostSettings(settings, next(iter(own), None)))
        links = sorted([*links, *own.values(), clock], key=_position)
        first = Builder(self._vocabulary, "epochs", steps_per_epoch).steps(start_epoch)
        return chain(*(from_links({link.name: _starting_at(link, first)}) for link in links))

    def parts(self, model: nn.Module | None, steps_per_epoch: int | None, **supplied: Any) -> Parts:
        """Builds the links and schedules, without an optimizer. `build` assembles them.

        Args:
            model: the module to select from. With None, the links select every leaf.
            steps_per_epoch: the number of updates in an epoch, if any time is in epochs.
            supplied: `teacher` and `example`, as `build` takes them.

        Returns:
            The links, the schedules for "lr" and "weight_decay" by group, and the number of updates.

        >>> sf.recipes.load("{learning_rate: 0.1, length: 8, chain: []}").parts(None, None).steps
        8
        """
        if steps_per_epoch is not None:
            require_count("steps_per_epoch", steps_per_epoch, least=1)
        supplied["model"] = model
        links: list[Link] = []
        rates: dict[str, list[tuple[int, Any]]] = {key: [] for key in _RATES}
        offset = end = 0
        stages = self._validated_stages()
        for at, (stage, node) in enumerate(stages):
            offset = offset if stage.alongside else end
            builder = Builder(self._vocabulary, stage.unit, steps_per_epoch, supplied, offset)
            chains = [
                builder.link(call, line)
                for call, line in zip(stage.chain or (), _link_lines(node), strict=True)
            ]
            with at_line(line_of(node, "length"), "length"):
                length = builder.value(stage.length, "length", None)
                length = max([0, *builder.moments]) if length is None else length
                require_count("length", length)
            end = max(end, offset + length)
            is_followed = at + 1 < len(stages) and not stages[at + 1][0].alongside
            links += _confined(chains, offset, end if is_followed else None)
            for key, name in _RATES.items():
                with at_line(line := line_of(node, name), name):
                    rate = replace(builder, offset=0).value(getattr(stage, name), name, line)
                    for value in () if rate is None else setting_values(rate):
                        require_within(name, 0 if value is None else value, 0)
                rates[key].append((offset, rate))
        merged = {key: learning_rates.across_stages(given) for key, given in rates.items()}
        return Parts(links, {key: by_group for key, by_group in merged.items() if by_group}, end)

    def _validated_stages(self) -> list[tuple[Any, Any]]:
        """Each stage's validated settings, with the data that holds their lines."""
        expected = settings_of("stage", Stage)
        return [
            (Stage(**validate_settings(self._vocabulary, expected, node, "a stage", None)), node)
            for node in stages_of(self._resolved())
        ]

    def _resolved(self) -> Any:
        given = {name: value for name, value in self.variables.items() if value is not None}
        variables = Variables(with_items(self.variables, given), OURS)
        return variables.resolve(with_items(self.data, {**self.data, "variables": None}))

    def _check(self) -> None:
        for stage in stages_of(self.data):  # even if a variable is still to be given
            for node, line in zip(stage.get("chain") or (), _link_lines(stage), strict=True):
                if not str(node).startswith("="):
                    split_call(self._vocabulary, "link", node, line)
        self.parts(None, _ANY_EPOCH)
        if make := self._optimizer():
            with at_line(line_of(self.data, "optimizer"), "the optimizer"):
                make(0.0)
        self.solver, self.removal  # noqa: B018

    def _optimizer(self) -> Callable[..., Transform] | None:
        data = self._resolved()
        if data.get("optimizer") is None:
            return None if all(stage.get("solver") for stage in stages_of(data)) else adamw
        line = line_of(data, "optimizer")
        name, settings, line = split_call(self._vocabulary, "optimizer", data["optimizer"], line)
        if "learning_rate" in settings:
            raise RecipeError("learning_rate belongs to a stage, beside its chain", line)
        arguments = Builder(self._vocabulary).arguments("optimizer", name, settings, line)
        return functools.partial(self._vocabulary["optimizer"][name], **arguments)

    def _clock(self, hosted: HostSettings) -> Link:
        """Returns the link that counts updates and records the recipe in what is shipped."""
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
    """Runs recipes one after another.

    Args:
        recipes: in order. If two give one variable different values, all expressions are worked out.

    Returns:
        A recipe with the stages of them all.

    >>> warm = sf.recipes.load("{length: 5, chain: []}")
    >>> sf.recipes.join(warm, sf.recipes.load("chain: [prune: {sparsity: 0.5, end: 20}]")).steps()
    25
    """
    pairs = [item for recipe in recipes for item in plain(recipe.variables).items()]
    variables = dict(pairs)
    clash = any(variables[name] != value for name, value in pairs)
    sources = [plain(recipe._resolved() if clash else recipe.data) for recipe in recipes]
    stages = [
        {key: value for key, value in stage.items() if at or key != "alongside"}
        for data in sources
        for at, stage in enumerate(stages_of(data))
    ]
    optimizers = [data["optimizer"] for data in sources if data.get("optimizer")]
    if any(optimizer != optimizers[0] for optimizer in optimizers):
        raise ValueError("the recipes name different optimizers, and a run has one. Keep only one.")
    functions: dict[str, Callable[..., Any]] = {}
    for name, function in (item for recipe in recipes for item in recipe.functions.items()):
        if functions.setdefault(name, function) is not function:
            raise ValueError(f"the recipes have different functions named {name!r}. Rename one.")
    data: dict[str, Any] = {"sparsefn": VERSION}
    if variables and not clash:
        data["variables"] = variables
    if optimizers:
        data["optimizer"] = optimizers[0]
    if any(later.get("slim") for later in sources[1:]):
        raise ValueError("only the first recipe may have `slim`, as that comes before all stages.")
    if sources and sources[0].get("slim"):
        data["slim"] = sources[0]["slim"]
    files = [file for recipe in recipes for file in recipe._sources]
    return Recipe({**data, "stages": stages}, functions=functions, sources=files)


def unless_default(solver: Solver | None) -> Solver | None:
    """None for `refit()`. Unlike the default, a named solver refuses each layer that it cannot solve."""
    return None if solver is None or solver.name == refit().name else solver


def stages_of(data: Any) -> list[Any]:
    """Returns the stages of a recipe's data. With no `stages` key, the recipe is its one stage."""
    own = with_items(data, {key: data[key] for key in data if key in STAGE_KEYS})
    stages = data.get("stages", [own])
    if not isinstance(stages, list) or not stages:
        raise RecipeError("stages must be a list of one or more stages", line_of(data, "stages"))
    for stage in stages:
        require_keys(stage, STAGE_KEYS, "a stage", line_of(data, "stages"))
        if not isinstance(stage.get("chain") or [], list):
            raise RecipeError(
                "a chain is a list: begin each link with a dash", line_of(stage, "chain")
            )
    return stages


def _link_lines(stage: Any) -> list[int | None]:
    links = stage.get("chain") or ()
    return [line_of(links, at) or line_of(stage, "chain") for at in range(len(links))]


def _confined(chains: list[Transform], start: int, end: int | None) -> Iterator[Link]:
    """A stage's links. Gradient transforms and penalties on weights act only while it lasts."""
    for link in (link for tx in chains for link in tx.links.values()):
        is_gate = link.gate is not None
        on_gradients = link.sees_learned and not (is_gate or link.traits.may_optimize)
        on_weights = link.penalty and not (link.probes or link.masks or link.view)
        if (on_gradients or on_weights) and (start or end is not None):
            delayed = from_links({link.name: _starting_at(link, start)})
            (link,) = during(delayed, start, end).links.values()
        yield link


def _starting_at(link: Link, first: int) -> Link:
    def init(params: Any, step: int | Tensor, **extras: Any) -> Any:
        return link.call("init", params, step=step + first, **extras)

    return replace(link, init=init) if first else link


def _position(link: Link) -> int:
    """Returns the link's place in a chain. One that names no stage is placed by its hooks."""
    stage = link.stage
    if stage == "any" and (link.masks or link.view):
        stage = "prune" if link.masks else "quantize"
    return get_args(protocol.Stage).index(stage)
