"""The recipe that the flags of `sparsefn compress` stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pydantic

from sparsefn import recipes
from sparsefn.export.huggingface.schemes import language_weights, scheme
from sparsefn.recipes.documents import call
from sparsefn.recipes.recipe import unless_default
from sparsefn.slimming.removal import Removal
from sparsefn.solving.solvers import Reparametrization, Solver
from sparsefn.tuning.gguf_types import scheme_named

SOLVERS: dict[str, Any] = {
    **dict.fromkeys(["default", "refit"], "refit"),
    **{effort: call("refit", effort=effort) for effort in ("fast", "thorough")},
    **{name: name for name in ("nearest", "gptq", "sparsegpt", "wanda", "awq", "smoothquant")},
    **{name: name for name in ("rotate", "equalize")},
}
"""Each name that `--solver` takes, and that solver in a recipe."""
_DEFAULT_SCHEME = "W4A16"
_BLOCK = 128  # the side of FP8_BLOCK's squares
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = pydantic.TypeAdapter(pydantic.ByteSize)
_NOT_FOR_GGUF = {
    "bits": "pass a --scheme such as Q4_K_M, or a --size such as 90MB",
    "group": "each of its types has its own blocks. Leave that out",
    "sparsity": "it stores zeros as it stores other weights, and is no faster. Pass a lower --size",
    "kv-cache": "llama.cpp quantizes its cache as it runs. Pass it --cache-type-k and --cache-type-v",
}


@dataclass(frozen=True)
class Flags:
    """Those that say how to compress, each under its own name.

    Attributes:
        unreached: the weights that no text reaches, which are ignored too.
    """

    scheme: str | None
    bits: int | None
    group: int | None
    sparsity: str | None
    ignore: tuple[str, ...]
    embeddings: bool
    solver: str | None
    size: str | None = None
    width: str | None = None
    heads: str | None = None
    layers: str | None = None
    experts: str | None = None
    recover: str | None = None
    unreached: tuple[str, ...] = ()

    def require_suited(self, is_gguf: bool, template: Path | None, kv_cache: object) -> None:
        """Raises if a flag does not go with the kind of output."""
        if not is_gguf:
            given = {"--size": self.size, "--template": template}
            given[f"--scheme {self.scheme}"] = self.scheme if _is_llama_cpps(self.scheme) else None
            for flag in (flag for flag, value in given.items() if value is not None):
                raise ValueError(f"{flag} goes with a GGUF file. End the name of --out with .gguf.")
            return
        for name, why in _NOT_FOR_GGUF.items():
            if (kv_cache if name == "kv-cache" else getattr(self, name)) is not None:
                raise ValueError(f"--{name} does not go with a GGUF file: {why}.")
        if self.scheme is not None and self.size is not None:
            raise ValueError("pass either --scheme or --size, as a scheme has its own size")
        if self.scheme is not None:
            scheme_named(self.scheme)
        self.size_in_bytes()

    def size_in_bytes(self) -> int | None:
        try:
            return None if self.size is None else int(_BYTES.validate_python(self.size))
        except pydantic.ValidationError:
            raise ValueError(
                f"--size must be like 90MB, 4.2GB or 8GiB, not {self.size!r}"
            ) from None

    def recipe(self, to_gguf: bool = False) -> recipes.Recipe:
        """It removes, prunes and quantizes. With no flag for any of those, it quantizes to 4 bits.

        A GGUF file is always quantized. Its scheme here only stands in, until its types are chosen.
        """
        if self.scheme is not None and self.bits is not None:
            raise ValueError("pass either --scheme or --bits, which stands for a scheme like W4A16")
        ignore = {"ignore": names} if (names := self.ignored()) else {}
        links = []
        if self.sparsity is not None:
            where = call("language_weights", **ignore) if ignore else "language_weights"
            links.append(call("prune", where=where, **_pruning(self.sparsity)))
        if settings := {"name": _DEFAULT_SCHEME} if to_gguf else self._scheme():
            links.append(call("scheme", **settings, **ignore))
        elif self.group is not None or self.embeddings:
            flag = "--embeddings" if self.embeddings else "--group"
            raise ValueError(f"{flag} goes with --bits or --scheme. Pass one, or leave it out.")
        elif self.ignore and not links:
            raise ValueError("--ignore says what not to quantize or prune. Pass --scheme too.")
        removal = {"slim": settings} if (settings := self._removal()) else {}
        return recipes.load({**removal, "solver": self._solver_node(), "chain": links})

    def beside(self, recipe: recipes.Recipe) -> recipes.Recipe:
        """`recipe`. Raises if a flag asks for what only the recipe may say."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "solver" and value not in (None, ()) and value is not False:
                raise ValueError(f"pass either --recipe or --{field.name}, not both")
        return recipe

    def chosen_solver(self, recipe: recipes.Recipe) -> Solver | Reparametrization | None:
        """The one that `--solver` names, or else the recipe's. None is the default one."""
        if self.solver is not None:
            recipe = recipes.load({"solver": self._solver_node(), "chain": []})
        return unless_default(recipe.solver)

    def reasons(self, model: Any) -> Mapping[str, str]:
        """Why some of the model's weights stay in float, or take another format.

        Raises if `--group` suits none of them.
        """
        unreached = dict.fromkeys(self.unreached, "in float: text alone does not reach it")
        if not (settings := self._scheme()):
            return language_weights(model, self.ignored())[1] | unreached
        chosen = scheme(model, **settings, ignore=self.ignored())
        shapes = ((layout, model.get_parameter(n).shape) for n, layout in chosen.where.items())
        widths = sorted({layout.features(shape)[1] for layout, shape in shapes})
        if self.group and all(width % self.group for width in widths):
            raise ValueError(
                f"groups of {self.group} do not divide the inputs of any layer "
                f"({', '.join(map(str, widths))}). Choose another --group, or leave it out."
            )
        return {**chosen.notes, **unreached}

    def _scheme(self) -> dict[str, Any]:
        """The settings of `sf.export.scheme`, or none if the flags only remove or prune."""
        does_else = self.sparsity is not None or self._removal()
        if self.scheme is None and self.bits is None and does_else:
            return {}
        name = f"W{self.bits}A16" if self.bits else self.scheme or _DEFAULT_SCHEME
        group = 0 if self.group is None and self.bits == 8 else self.group
        settings = {"name": name, "group": group, "embeddings": self.embeddings or None}
        return {key: value for key, value in settings.items() if value is not None}

    def _removal(self) -> dict[str, Any]:
        """The settings of `sf.slim`, or none if the flags remove nothing."""
        given = {key: getattr(self, key) for key in ("width", "heads", "layers", "experts")}
        settings = {key: _amount(key, text) for key, text in given.items() if text is not None}
        if not settings and self.recover is not None:
            raise ValueError("--recover goes with --width, --heads, --layers or --experts.")
        if not any(settings.values()) and (self.scheme or self.bits or self.sparsity):
            return {}
        if self.recover is not None:
            settings["recover"] = _seconds(self.recover)
        blocks = _BLOCK if "BLOCK" in (self.scheme or "").upper() else None
        if self.width is not None and (multiple := self.group or blocks):
            settings["multiple"] = multiple
        if settings:
            Removal(**settings)
        return settings

    def _solver_node(self) -> Any:
        if (name := (self.solver or "default").lower()) not in SOLVERS:
            raise ValueError(f"--solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")
        return SOLVERS[name]

    def ignored(self) -> list[str]:
        """Commas separate names, but may be part of a regular expression."""
        lists = ([x] if x.startswith("re:") and "{" in x else x.split(",") for x in self.ignore)
        given = [name.strip() for names in lists for name in names if name.strip()]
        # A layer's own name, such as down_proj, stands for that layer in every block.
        anywhere = [f"*.{name}" for name in given if re.fullmatch(r"[a-z_][\w.]*", name)]
        return [*given, *anywhere, *self.unreached]


def _is_llama_cpps(scheme: str | None) -> bool:
    return bool(scheme and re.match(r"I?Q\d_", scheme.upper()))


def _amount(flag: str, text: str) -> Any:
    if not re.fullmatch(r"\d+|0?\.\d+|\d\d?(\.\d+)?%", text):
        counts = ", or how many, like 4" if flag in ("layers", "experts") else ""
        raise ValueError(f"--{flag} is the share to remove, like 0.25 or 25%{counts}, not {text!r}")
    if text.endswith("%"):
        return float(text[:-1]) / 100
    return int(text) if text.isdigit() else float(text)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)([a-z]*)", text)
    if not found or found[2] not in _SECONDS:
        raise ValueError(f"--recover must be a time like 90, 90s, 10m or 1h, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def _pruning(sparsity: str) -> dict[str, Any]:
    """The settings of `prune` for `--sparsity`."""
    if found := re.fullmatch(r"([1-9]\d?):([1-9]\d?)", sparsity):
        n, m = map(int, found.groups())
        if n < m:
            return {"sparsity": 1 - n / m, "pattern": call("n_of_m", n=n, m=m)}
    elif re.fullmatch(r"0?\.\d+|0", sparsity):
        return {"sparsity": float(sparsity)}
    elif re.fullmatch(r"\d\d?(\.\d+)?%", sparsity):
        return {"sparsity": float(sparsity[:-1]) / 100}
    raise ValueError("--sparsity must be below 1 and like 0.5, 50% or 2:4")
