"""Distillation as a link, for loss functions that know nothing of a teacher."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.branching import any_member
from sparsefn.base.schedules import Number, in_range
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names, require_range, require_within
from sparsefn.core.link import count_step, start_count
from sparsefn.core.phases import add_observation
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.models.huggingface import is_encoder_decoder
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.module_names import select_modules
from sparsefn.models.outputs import output_tensors
from sparsefn.models.state import OwnHook
from sparsefn.training import losses


def distill(
    model: nn.Module,
    teacher: nn.Module,
    hardness: Number = 0.5,
    *,
    temperature: Number = 2.0,
    outputs: Sequence[str | int] | None = None,
    layers: str | list[str] | None = None,
    gain: Number | None = None,
    start: int = 0,
    end: int | None = None,
) -> Transform:
    """Adds knowledge distillation to the loss, with no change to the loss function (Hinton et al., 2015).

    The objective becomes `(1 - hardness) * loss + gain * divergence`. The link hooks `model` while the loss
    function runs, so a step with it is not one compiled graph.

    Args:
        model: the student, which the loss function runs.
        teacher: it gets the inputs that `model` does, in eval mode. If it is `model`, a copy is taken now.
        hardness: the teacher's share of the objective, from 0 to 1.
        temperature: what both sets of logits are divided by.
        outputs: the keys or positions of the outputs to compare by `sf.losses.distillation`. By default,
            all logits.
        layers: names of submodules to compare instead, by `sf.losses.layer_distillation`.
        gain: the weight of the divergence. By default the hardness.
        start: the applied updates before it begins.
        end: the applied updates after which it stops. None is never.

    Returns:
        A link, which may go anywhere in a chain after the gates.

    >>> model, teacher = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    >>> tx, params = sf.distill(model, teacher, hardness=1.0), sf.params(teacher)
    >>> loss_fn = lambda params, x: sf.call(model, params, {}, x)[0].sum()
    >>> objective, _ = tx.wrap(loss_fn, tx.init(params))(params, torch.randn(2, 4))
    >>> round(float(objective), 5)  # with the teacher's own weights
    0.0
    """
    require_within("hardness", hardness, 0, 1)
    require_within("temperature", temperature, 1e-12)
    require_range(start, end)
    teacher = copy.deepcopy(teacher) if teacher is model else teacher
    paths = [] if layers is None else _shared_paths(model, teacher, layers)
    # An encoder-decoder makes its decoder's inputs from the labels.
    unneeded = () if is_encoder_decoder(model) else ("labels",)

    @contextlib.contextmanager
    def context(state: State, seen: Leaves) -> Iterator[None]:
        ours: Leaves = {}

        def compare(module: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
            if not torch.is_grad_enabled():
                return
            theirs: Leaves = {}
            given = {key: value for key, value in kwargs.items() if key not in unneeded}
            with _keeping(teacher, paths, theirs):
                wanted = run_in_eval_mode(teacher, lambda: teacher(*args, **given))
            divergence = (
                losses.layer_distillation(ours, theirs)
                if paths
                else _divergence(_chosen(out, outputs), _chosen(wanted, outputs), temperature)
            )
            add_observation(seen, "divergence", divergence, torch.add)
            add_observation(seen, "calls", torch.ones(()), torch.add)
            ours.clear()

        if not any_member(in_range(state["step"], start, end)):
            yield
            return
        with (
            _keeping(model, paths, ours),
            model.register_forward_hook(OwnHook(compare), with_kwargs=True),
        ):
            yield

    def loss(loss: Tensor, state: State, seen: Leaves, share: Number) -> Tensor:
        active = in_range(state["step"], start, end)
        if not any_member(active) or not torch.is_grad_enabled():
            return loss
        if "divergence" not in seen:
            raise ValueError(
                f"distill saw no call of this {type(model).__name__}. Give it the module that the "
                "loss function runs."
            )
        mean = seen["divergence"] / seen["calls"]
        taught = (1 - hardness) * loss + share * (hardness if gain is None else gain) * mean
        return torch.where(active, taught, loss)

    return Transform(
        start_count,
        count_step,
        name="distill",
        stage="penalty",
        traits=Traits(passes_updates=True),
        context=context,
        loss=loss,
    )


def _shared_paths(model: nn.Module, teacher: nn.Module, layers: str | list[str]) -> list[str]:
    paths = select_modules(model, layers)
    if missing := [path for path in paths if path not in dict(teacher.named_modules())]:
        raise ValueError(
            f"the teacher has no {format_names(missing)}. Choose layers that both have."
        )
    return paths


@contextlib.contextmanager
def _keeping(model: nn.Module, paths: list[str], kept: Leaves) -> Iterator[None]:
    def keep(path: str, module: nn.Module, args: Any, out: Any) -> None:
        kept[path] = next(iter(output_tensors(out).values())).clone()

    with contextlib.ExitStack() as hooks:
        for path in paths:
            hook = OwnHook(functools.partial(keep, path))
            hooks.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield


def _chosen(out: Any, outputs: Sequence[str | int] | None) -> list[Tensor]:
    found = output_tensors(out)
    if outputs and not isinstance(out, Tensor):
        if missing := [str(key) for key in outputs if str(key) not in found]:
            raise ValueError(
                f"the model gives no {format_names(missing)} to distil. It gives {format_names(found)}."
            )
        return [found[str(key)] for key in outputs]
    logits = (
        [x for name, x in found.items() if "logits" in name] if isinstance(out, Mapping) else []
    )
    return logits or [x for x in found.values() if x.is_floating_point() and x.ndim]


def _divergence(ours: list[Tensor], theirs: list[Tensor], temperature: Number) -> Tensor:
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([losses.distillation(a, b, temperature) for a, b in pairs]).mean()
