"""Whether the config of a transformers model still builds that very model."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from sparsefn.models.depth_settings import LAYER_INDEX
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.pretrained import blank_model
from sparsefn.models.state import copy_with

M = TypeVar("M", bound=nn.Module)
_PLAIN = (bool, int, float, str, type(None))
_RUN_TIME = ("training", "gradient_checkpointing", "name_or_path")


def twin(model: M) -> M:
    """A copy of the modules, in eval mode, that shares the memory of the parameters."""
    leaves = {name: leaf.detach() for name, leaf in model.named_parameters()}
    return copy_with(model, leaves).eval()


def blueprint(module: nn.Module) -> tuple[Any, ...]:
    """The classes, shapes and settings in `module`, without its place in a stack or its dropout."""
    parts: list[Any] = [(name, leaf.shape) for name, leaf in module.named_parameters()]
    for path, part in module.named_modules():
        if "drop" not in f"{path}{type(part).__name__}".lower():
            parts += [(path, type(part)), *_settings(part)]
    return tuple(parts)


def rebuilt(model: Any) -> nn.Module | None:
    """What transformers would build from the saved config, with no weights. None if nothing."""
    if not is_pretrained_model(model):
        return None
    try:
        return blank_model(type(model.config).from_dict(model.config.to_dict()), type(model))  # type: ignore[no-any-return]
    except Exception:  # a config may raise anything at settings that do not go together
        return None


def is_described(model: nn.Module, paths: list[str]) -> bool:
    """Whether the config builds the modules at `paths` as they are."""
    built = rebuilt(model)
    modules = {} if built is None else dict(built.named_modules())
    return all(
        path in modules and blueprint(modules[path]) == blueprint(model.get_submodule(path))
        for path in paths
    )


def _settings(module: nn.Module) -> list[tuple[str, Any]]:
    return [
        (key, value)
        for key, value in sorted(vars(module).items())
        if isinstance(value, _PLAIN)
        and not (key.startswith("_") or key in _RUN_TIME or "drop" in key)
        and not LAYER_INDEX.fullmatch(key)
    ]
