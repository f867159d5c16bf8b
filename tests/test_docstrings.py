"""Every public name says what it does, what it takes and what it returns. Functions show an example."""

import inspect
import pkgutil
import re

import pytest

import sparsefn as sf

MODULES = [name for name in sf.__all__ if inspect.ismodule(getattr(sf, name))]
CLASSES = {
    "sparsefn.bridges.attach:Handle": "torch",
    "sparsefn.bridges.trainer:Compression": "transformers",
    "sparsefn.bridges.lightning:Compression": "lightning",
}
"""Public classes that no `__all__` lists, each with the package that it needs."""


def described(doc):
    """The names that have an entry under `Args:` or `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)+)", doc + "\n", re.MULTILINE)
    return set(re.findall(r"^ {4}\**(\w+)(?: \(.*?\))?:\s+\S", "".join(sections), re.MULTILINE))


def undescribed(fn, doc):
    names = [n for n in inspect.signature(fn).parameters if n not in ("self", "cls")]
    return [f"no entry for {n}" for n in names if n[0] != "_" and n not in described(doc)]


def function_faults(fn, needs_example):
    if not (doc := inspect.cleandoc(fn.__doc__ or "")):
        return ["no docstring"]
    faults = undescribed(fn, doc)
    returns = inspect.signature(fn).return_annotation not in ("None", None)
    if returns and not re.search(r"^(Returns|Yields)\b", doc, re.MULTILINE):
        faults.append("no Returns")
    if needs_example and ">>> " not in doc:
        faults.append("no example")
    return faults


def class_faults(cls):
    # A dataclass or a named tuple without a docstring is given its signature as one.
    if not cls.__doc__ or cls.__doc__.startswith(f"{cls.__name__}("):
        return ["no docstring"]
    faults = []
    if not getattr(cls, "_is_protocol", False) and {"__init__", "__new__"} & set(vars(cls)):
        docs = (inspect.cleandoc(x.__doc__ or "") for x in (cls, cls.__init__))
        faults += undescribed(cls, "\n\n".join(docs))
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("sparsefn")]
    for name, member in vars(cls).items():
        # An override, such as a callback's hook, is described by the library that calls it.
        if (name[0] == "_" and name != "__call__") or any(name in vars(b) for b in foreign):
            continue
        if inspect.isfunction(member) or isinstance(member, (staticmethod, classmethod)):
            faults += [f"{name}: {f}" for f in function_faults(getattr(cls, name), False)]
        elif isinstance(member, property) and not member.__doc__:
            faults += [] if name in described(inspect.getdoc(cls)) else [f"{name}: no docstring"]
    return faults


def faults_of(public):
    if inspect.isclass(public):
        return class_faults(public) if public.__module__.startswith("sparsefn") else []
    return function_faults(public, True) if inspect.isfunction(inspect.unwrap(public)) else []


@pytest.mark.parametrize(
    "module", [sf, *(getattr(sf, name) for name in MODULES)], ids=["sf", *MODULES]
)
def test_every_public_name_is_described(module):
    faults = {name: faults_of(getattr(module, name)) for name in module.__all__}
    report = [f"{name}: {'; '.join(found)}" for name, found in faults.items() if found]
    assert not report, "\n".join(report)


@pytest.mark.parametrize(
    "path",
    [
        path if package == "torch" else pytest.param(path, marks=pytest.mark.slow)
        for path, package in CLASSES.items()
    ],
)
def test_the_handle_and_the_callbacks_are_described(path):
    pytest.importorskip(CLASSES[path])
    faults = faults_of(pkgutil.resolve_name(path))
    assert not faults, "; ".join(faults)


def test_what_a_docstring_leaves_out_is_found():
    def scale(x, *rest, factor=2) -> float:
        """Multiplies by factor.

        Args:
            x: a number, whose
                factor: is only mentioned here.
            *rest: more.
        """

    assert faults_of(scale) == ["no entry for factor", "no Returns", "no example"]
