"""Whether the config of a transformers model still builds that very model."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from sparsefn.base.validation import describe_mismatch
from sparsefn.models.depth_settings import LAYER_INDEX
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.state import copy_with
from sparsefn.shrinking.configs import built_from_config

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


def is_described(model: nn.Module, paths: list[str]) -> bool:
    """Whether the config builds the modules at `paths` as they are."""
    built = built_from_config(model) if is_pretrained_model(model) else None
    modules = {} if built is None else dict(built.named_modules())
    return all(
        path in modules and blueprint(modules[path]) == blueprint(model.get_submodule(path))
        for path in paths
    )


def has_its_shapes(model: nn.Module) -> bool:
    """Whether the config builds a model that these weights fit."""
    built = built_from_config(model)
    return built is not None and not describe_mismatch(built.state_dict(), model.state_dict())


def _settings(module: nn.Module) -> list[tuple[str, Any]]:
    return [
        (key, value)
        for key, value in sorted(vars(module).items())
        if isinstance(value, _PLAIN)
        and not (key.startswith("_") or key in _RUN_TIME or "drop" in key)
        and not LAYER_INDEX.fullmatch(key)
    ]
