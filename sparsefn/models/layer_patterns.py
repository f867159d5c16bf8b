"""Finding a model's leaves by the names and classes of their layers, as other libraries do."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence, Set

from torch import Tensor, nn

from sparsefn.models.huggingface import is_conv1d, is_experts
from sparsefn.models.weights import WeightSlot, weight_slots

_WORD = re.compile(r"(?<!\\)[A-Za-z_]\w+")  # not the letter of an escape, such as \d


class LayerIndex:
    """The leaves that each path and each class of a model stands for.

    An entry is a class's name, or a glob or "re:" pattern for a leaf or any module around it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.slots: dict[Tensor, list[WeightSlot]] = {}
        for slot in weight_slots(model):
            self.slots.setdefault(slot.leaf, []).append(slot)
        self.paths: dict[str, set[Tensor]] = {}
        self.classes: dict[str, set[Tensor]] = {}
        for leaf, places in self.slots.items():
            for name in {name for slot in places for name in slot.names}:
                for path in _paths(name):
                    self.paths.setdefault(path, set()).add(leaf)
                    for kind in class_names(self.modules[path]) if path in self.modules else ():
                        self.classes.setdefault(kind, set()).add(leaf)

    @property
    def names(self) -> list[str]:
        return [*self.paths, *self.classes]

    def matched(self, entry: str) -> set[Tensor]:
        if entry in self.paths:
            own = [self.paths[entry]]
        else:
            match = compiled_pattern(entry).match
            own = [leaves for path, leaves in self.paths.items() if match(path)]
        return set[Tensor]().union(*own, self.classes.get(entry, ()))

    def misspelling(self, entries: Sequence[str], at_stake: Set[Tensor], fate: str) -> str | None:
        """Describes an entry that nearly names some of `at_stake`, and so leaves them to their `fate`.

        Recipes list the layers of many models, so only a near miss that changes the result is wrong.
        """
        for entry in entries:
            if entry in self.paths or entry in self.modules or entry in self.classes:
                continue
            matches = self.matched(entry)
            for wrong, right, corrected in _near_misses(entry, self.names, matches):
                if (self.matched(corrected) - matches) & at_stake:
                    written = repr(entry) if wrong == entry else f"{wrong!r} in {entry!r}"
                    return (
                        f"{written} matches nothing, so {right!r} would be {fate}. "
                        "Write that name, or remove the entry."
                    )
        return None


def listed(entries: str | Sequence[str] | None) -> Sequence[str]:
    return [entries] if isinstance(entries, str) else entries or []


def class_names(module: nn.Module) -> list[str]:
    if is_conv1d(module):  # GPT-2's, which is a linear layer
        return ["Conv1D", "Linear"]
    own = [kind.__name__ for kind in type(module).__mro__[:-2] if kind.__name__ != "Sequential"]
    is_linear = isinstance(module, nn.MultiheadAttention) or is_experts(module)
    return [*own, "Linear"] if is_linear else own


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


def compiled_pattern(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
    except re.error as error:
        raise ValueError(f"{entry!r} is not a valid regular expression: {error}") from None


def _paths(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)][::-1]
