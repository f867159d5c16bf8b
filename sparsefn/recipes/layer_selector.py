"""Choosing weights by their layers' names and classes, as other libraries' recipes do."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence, Set

from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, is_matrix
from sparsefn.base.validation import format_names
from sparsefn.models.peft import adapter_parameters
from sparsefn.models.weights import WeightSlot, all_weights, require_compressible, weight_slots
from sparsefn.recipes.errors import RecipeError, unknown_name

_WORD = re.compile(r"(?<!\\)[A-Za-z_]\w+")  # not the letter of an escape, such as \d


class SkipLink(RecipeError):
    """Leaves a link out of the chain, as when its optional selector is empty."""


def layers(
    model: nn.Module,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    *,
    within: str | Sequence[str] | None = None,
    kinds: str | Sequence[str] | None = None,
    vectors: bool = False,
    divisible: Sequence[int] | None = None,
    optional: bool = False,
) -> Weights:
    """Selects weights by the names and classes of their layers.

    Each entry is a class's name, or a glob or "re:" pattern for a leaf or any module around it. PEFT's
    adapters are taken only by an entry of `include` that matches nothing else. An entry that looks
    like a misspelling is an error, if the right spelling would change what is selected.

    Args:
        model: the module to select from.
        include: each entry must match something, unless the selector is `optional`.
        exclude: leaves to leave out. An entry may match nothing.
        within: a leaf must also match one of these.
        kinds: only the weights of layers whose class, or a base class, has one of these in its name.
        vectors: take biases and norms too.
        divisible: only weights whose outputs and inputs these two numbers divide.
        optional: if nothing is selected, the link is left out.

    Returns:
        A selector, as from `sf.weights`.
    """
    layouts, adapters = all_weights(model), adapter_parameters(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    kinds = [kinds] if isinstance(kinds, str) else kinds
    slots: dict[Tensor, list[WeightSlot]] = {}
    for slot in weight_slots(model):
        slots.setdefault(slot.leaf, []).append(slot)
    known: dict[str, set[Tensor]] = {}  # the leaves that each path and each class stands for
    classes: dict[str, set[Tensor]] = {}
    for leaf, places in slots.items():
        for name in {name for slot in places for name in slot.names}:
            for path in _paths(name):
                known.setdefault(path, set()).add(leaf)
                for kind in _classes(modules[path]) if path in modules else ():
                    classes.setdefault(kind, set()).add(leaf)

    def matched(
        entries: str | Sequence[str], strict: bool = False, last: Set[Tensor] = frozenset()
    ) -> set[Tensor]:
        found: set[Tensor] = set()
        for entry in _listed(entries):
            if entry in known:
                own = [known[entry]]
            else:
                match = _compiled(entry).match
                own = [leaves for path, leaves in known.items() if match(path)]
            own += [classes[entry]] if entry in classes else []
            if strict and not own:
                raise unknown_name("leaf or layer of this model", entry, [*known, *classes], None)
            matches = set[Tensor]().union(*own)
            found |= matches - last or matches
        return found

    def fits(name: str, leaf: Tensor) -> bool:
        holders = [slot.layer for slot in slots[leaf] if "weight" in slot.key]
        sizes = layouts.layout_of(name).features(leaf.shape) if leaf.ndim else ()
        return (
            (is_matrix(leaf) or (vectors and leaf.is_floating_point() and leaf.ndim > 0))
            and (kinds is None or any(k in c for k in kinds for m in holders for c in _classes(m)))
            and not any(size % unit for size, unit in zip(sizes, divisible or (), strict=False))
        )

    chosen = set(slots) - adapters if include is None else matched(include, not optional, adapters)
    chosen = chosen if within is None else chosen & matched(within)
    excluded = matched(exclude)
    eligible = {
        leaf: name
        for name, leaf in model.named_parameters()
        if leaf in slots and leaf not in excluded and fits(name, leaf)
    }
    found: dict[str, Layout] = {
        name: layouts.layout_of(name) for leaf, name in eligible.items() if leaf in chosen
    }
    # Recipes list the layers of many models, so only a near miss that changes the result is wrong.
    for entries, at_stake, fate in (
        (exclude, eligible.keys() & chosen, "compressed"),
        ([*_listed(include), *_listed(within)], eligible.keys() - chosen - adapters, "missed"),
    ):
        for entry in _listed(entries):
            if entry in known or entry in modules or entry in classes:
                continue
            for wrong, right, corrected in _near_misses(
                entry, [*known, *classes], matched([entry])
            ):
                if (matched([corrected]) - matched([entry])) & at_stake:
                    written = repr(entry) if wrong == entry else f"{wrong!r} in {entry!r}"
                    raise RecipeError(
                        f"{written} matches nothing, so {right!r} would be {fate}. "
                        "Write that name, or remove the entry."
                    )
    if not found and optional:
        raise SkipLink("an optional selector chose nothing")
    if not found:
        raise ValueError(
            f"no weight is left of {format_names(include or ['the model'])}. Use the model that it is for."
        )
    require_compressible(model, found)
    return Weights(found)


def _near_misses(entry: str, names: list[str], matches: Set[Tensor]) -> Iterator[tuple[str, ...]]:
    """Yields each text in `entry` that may be wrong, what may be meant, and the entry with that."""
    if not matches:
        yield from ((entry, name, name) for name in names if name.endswith(f".{entry}"))
    parts = sorted({part for name in names for part in name.split(".")})
    for word in _WORD.finditer(entry):
        if matches and any(word[0] in part for part in parts):
            continue
        for part in parts:
            # A pattern reaches into every block, where out_proj is no misspelling of o_proj.
            is_comparable = not entry.startswith("re:") or abs(len(part) - len(word[0])) <= 1
            if is_comparable and _is_misspelling(word[0], part):
                yield word[0], part, entry[: word.start()] + part + entry[word.end() :]


def _is_misspelling(written: str, real: str) -> bool:
    """Whether the two differ slightly, and not just in a layer's number."""
    written, real = re.sub(r"\d+", "", written), re.sub(r"\d+", "", real)
    return written != real and difflib.SequenceMatcher(None, written, real).ratio() > 0.85


def _listed(entries: str | Sequence[str] | None) -> Sequence[str]:
    return [entries] if isinstance(entries, str) else entries or []


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
    except re.error as error:
        raise ValueError(f"{entry!r} is not a valid regular expression: {error}") from None


def _paths(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)][::-1]


def _classes(module: nn.Module) -> list[str]:
    if type(module).__name__ == "Conv1D":  # GPT-2's, which is a linear layer
        return ["Conv1D", "Linear"]
    own = [kind.__name__ for kind in type(module).__mro__[:-2] if kind.__name__ != "Sequential"]
    return [*own, "Linear"] if isinstance(module, nn.MultiheadAttention) else own
