"""`recover`: a short distillation from the original model, within a time limit."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base import matmul
from sparsefn.base.dtypes import upcast
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_count, require_finite, require_within
from sparsefn.core.transform import Transform, chain
from sparsefn.models import huggingface
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner, copy_call, leaf_loader
from sparsefn.models.runner import call as call_on
from sparsefn.models.state import copy_with
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.calibration import Calibration, ordered_by_content
from sparsefn.oneshot.self_generation import own_text
from sparsefn.optim.gates import skip_nonfinite
from sparsefn.optim.rules import adam
from sparsefn.slimming.blueprints import twin
from sparsefn.slimming.divergence import compared_output, mean_divergences
from sparsefn.training.distilling import distill
from sparsefn.training.step import make_step

M = TypeVar("M", bound=nn.Module)

LEARNING_RATE = 1e-3
_BETAS = (0.8, 0.99)
_WARM_UP = 8  # steps
_CHECKS = 3  # on held-out calls, after the first
_HELD_OUT, _MOST_HELD_OUT = 8, 32  # one call in so many, and at most so many
_CHECK_SHARE = 0.04  # of the time, for each check
_SETBACK = 0.3  # of the learning rate is left after a check that shows no gain
_GIVEN_STEPS = 2  # on the user's batches, for each on the model's own text
_OWN_TOKENS = 2**13  # that a model writes at a time
_SMALLEST_SIZE = 0.01  # as which a leaf of zeros counts


@dataclass(frozen=True)
class Recovered(Generic[M]):
    """What `sf.recover` returns.

    Attributes:
        model: a copy of the model, with the best weights that were seen.
        before: its divergence from the teacher on the held-out batches, as it was given.
        after: the same for `model`. It is never more than `before`.
        steps: the updates that were made.
    """

    model: M
    before: float
    after: float
    steps: int


@torch.inference_mode(False)
def recover(
    model: M,
    teacher: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    seconds: float | None = 60.0,
    steps: int | None = None,
    learning_rate: float = LEARNING_RATE,
    trainable: Selector | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Recovered[M]:
    """Trains a smaller model to give a teacher's outputs, for a limited time. It needs no labels.

    The loss is the KL divergence between the logits of transformers models, and else the relative
    squared error. Some batches are held out and checked four times. A check that shows no gain goes
    back to the best weights and lowers the rate, so the result is never worse on them than `model`.
    Zeros in a pruned matrix stay. Both models run in eval mode, and neither is changed.

    Args:
        model: the student, on the same device as the teacher.
        teacher: usually the model that it was cut from.
        batches: at least two, as for `sf.oneshot`. They are read into memory before the time starts.
            With none, a causal language model of transformers writes text.
        seconds: the time limit, checks included. None leaves it to `steps`.
        steps: the most updates. With no time limit, the result is the same in every run.
        learning_rate: Adam's highest rate, as a share of each leaf's root mean square.
        trainable: the leaves to train. By default, all but embeddings and frozen ones.
        tokenizer: as for `sf.oneshot`.
        seed: for the order of the batches, and the text that is written.

    Returns:
        A record with the new `model`, its held-out divergence `before` and `after`, and the `steps`.

    >>> teacher, model = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    >>> result = sf.recover(model, teacher, torch.randn(8, 16, 4).unbind(), steps=20)
    >>> result.after < result.before
    True
    """
    if seconds is None and steps is None:
        raise ValueError("recover needs a limit. Pass seconds= or steps=.")
    require_finite(seconds=seconds or 0, learning_rate=learning_rate)
    require_within("seconds", seconds or 0, 0)
    require_within("learning_rate", learning_rate, 0)
    require_count("steps", steps or 0)
    if batches is None and not huggingface.is_causal_language_model(teacher):
        raise ValueError(
            "recover needs batches. Only a causal language model of transformers writes its own."
        )
    data = Calibration.of(twin(teacher), batches, {})
    limits = Limits(math.inf if seconds is None else seconds, math.inf if steps is None else steps)
    return recovered(model, data, limits, learning_rate, trainable, tokenizer, seed)


class Limits(NamedTuple):
    seconds: float = math.inf
    steps: float = math.inf


def recovered(
    model: M,
    data: Calibration,
    limits: Limits,
    rate: float = LEARNING_RATE,
    trainable: Selector | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    title: str | None = "Recovering",
) -> Recovered[M]:
    """`recover`, where `data` has the teacher in eval mode. With no `title` it shows no progress."""

    def write(round: int) -> list[Call]:
        text = own_text(data, _OWN_TOKENS, seed + 1 + round, tokenizer)
        return [((), {"input_ids": ids}) for ids in text]

    given, written, held_out = _split(data.given, data.own if data.calls else write(0))
    clock = _Clock(limits)
    own = {name: leaf.detach() for name, leaf in model.named_parameters()}
    judge = _Judge(twin(model), data.runner(), held_out, _CHECK_SHARE * limits.seconds)
    clock.reserve = clock.elapsed()  # for the last check
    names = _trainable_names(model, trainable)
    trainer = _Trainer(model, data.model, judge, rate, clock)
    best, lowest = {name: own[name] for name in names}, judge.start
    streams = [_shuffled(given, None, clock, seed)] * _GIVEN_STEPS if given else []
    streams += [_shuffled(written, write, clock, seed)] if written else []
    stream = map(next, itertools.cycle(streams))
    ends = [(at + 1) / (5 * _CHECKS) for at in range(5 * _CHECKS)]
    trainer.restart(best)
    for at, end in enumerate(progress(ends, title) if title else ends, 1):
        while clock.spent() < end:
            trainer.step(copy_call(next(stream), data.device))
        if at % 5 == 0 and trainer.has_moved:
            leaves = trainer.leaves()
            if (found := judge.divergence(leaves)) < lowest:
                best, lowest = leaves, found
            else:
                trainer.rate *= _SETBACK
                trainer.restart(best)
    result = copy_with(model, {name: leaf.clone() for name, leaf in (own | best).items()})
    return Recovered(result, judge.start, lowest, clock.steps)


class _Clock:
    """How much of the limits is spent. It keeps back `reserve` seconds, and the time of a step."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.began = limits, time.monotonic()
        self.steps, self.reserve, self.last_step = 0, 0.0, 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def left(self) -> float:
        return self.limits.seconds - self.elapsed() - self.reserve - self.last_step

    def spent(self) -> float:
        if self.left() <= 0 or self.steps >= self.limits.steps:
            return 1.0
        elapsed = self.elapsed()
        return max(elapsed / (elapsed + self.left()), self.steps / self.limits.steps)


class _Judge:
    """Measures versions of the student on as many held-out calls as fit in `seconds`."""

    def __init__(
        self, student: nn.Module, teacher: Runner, calls: Sequence[Call], seconds: float
    ) -> None:
        self.student, self.teacher, self.calls = student, teacher, list[Call]()
        began, found = time.monotonic(), []
        wanted, self.compares_logits = compared_output(teacher.run(calls[0]))
        if (shape := compared_output(self._runner({}).run(calls[0]))[0].shape) != wanted.shape:
            raise ValueError(
                f"the model's output has the shape {tuple(shape)}, and the teacher's "
                f"{tuple(wanted.shape)}. Pass the model that it was made from."
            )
        for call in calls:
            self.calls.append(call)
            found += mean_divergences([self._runner({})], teacher, [call])
            if time.monotonic() - began > seconds and len(self.calls) > 1:
                break
        self.start = sum(found) / len(found)

    def divergence(self, leaves: Leaves) -> float:
        runner = self._runner(leaves)
        found = [mean_divergences([runner], self.teacher, [call])[0] for call in self.calls]
        return sum(found) / len(found)

    def _runner(self, leaves: Leaves) -> Runner:
        return Runner(self.student, leaf_loader(self.student, leaves), {}, self.teacher.device)


class _Compared(nn.Module):
    """A model that gives only the tensor to compare, from a submodule that `distill` can name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.output = model, nn.Identity()

    def forward(self, call: Call) -> Tensor:
        args, kwargs = copy_call(call)
        out = self.model(*args, **huggingface.without_cache(self.model, kwargs))
        return self.output(compared_output(out)[0])  # type: ignore[no-any-return]


class _Trainer:
    """Steps of Adam in float32, on a rate that falls to zero as the limits are spent."""

    def __init__(
        self, model: nn.Module, teacher: nn.Module, judge: _Judge, rate: float, clock: _Clock
    ) -> None:
        self.rate, self.clock, self.has_moved = rate, clock, False
        self._dtypes = {name: leaf.dtype for name, leaf in model.named_parameters()}
        student, device = _Compared(twin(model)), next(model.parameters()).device
        layers = None if judge.compares_logits else "output"
        tx = chain(
            skip_nonfinite(),
            distill(student, _Compared(teacher), 1.0, temperature=1.0, layers=layers),
            adam(lambda _: torch.tensor(self._rate_now()), _BETAS, eps=1e-12),
            _relative_to_weights(),
        )

        def loss(params: Leaves, call: Call) -> Tensor:
            own = {f"model.{name}": x.to(self._dtypes[name]) for name, x in params.items()}
            call_on(student, own, {}, call)  # `distill` watches it, and gives all of the loss
            return torch.zeros((), device=device)

        is_large = max(map(Tensor.numel, model.parameters())) >= matmul.LARGE
        fast = torch.bfloat16 if is_large and matmul.has_bfloat16(device) else None
        self._init = tx.init
        self._step = make_step(loss, tx, donate=True, autocast=fast, compile=False)

    def restart(self, leaves: Leaves) -> None:
        self._params = {name: upcast(leaf).clone() for name, leaf in leaves.items()}
        self._state, self._first_step = self._init(self._params), self.clock.steps

    def step(self, call: Call) -> None:
        began = time.monotonic()
        self._params, self._state, _ = self._step(self._params, self._state, call)
        self.clock.steps += 1
        self.clock.last_step, self.has_moved = time.monotonic() - began, True

    def leaves(self) -> Leaves:
        """The weights as they would ship."""
        self.has_moved = False
        return {name: x.to(self._dtypes[name], copy=True) for name, x in self._params.items()}

    def _rate_now(self) -> float:
        warmth = min(1, (self.clock.steps - self._first_step + 1) / _WARM_UP)
        return self.rate * warmth * (1 - self.clock.spent())


def _relative_to_weights() -> Transform:
    """Scales each leaf's update by the size of its weights, and keeps a pruned matrix's zeros."""

    def factor(leaf: Tensor) -> Tensor:
        size = leaf.square().mean().sqrt().clamp(min=_SMALLEST_SIZE)
        is_pruned = leaf.ndim > 1 and 0 < leaf.count_nonzero() < 0.99 * leaf.numel()
        return size * (leaf != 0) if is_pruned else size

    def init(params: Leaves) -> State:
        return {name: factor(leaf) for name, leaf in params.items()}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        return {name: change * state[name] for name, change in updates.items()}, state

    return Transform(init, update, name="relative")


def _trainable_names(model: nn.Module, trainable: Selector | None) -> list[str]:
    leaves: Leaves = {n: x for n, x in model.named_parameters() if x.is_floating_point()}
    if trainable is not None:
        return list(select(trainable, leaves))
    names = [name for name in leaves if name not in embedding_names(model)] or list(leaves)
    # A model that is frozen as a whole is so for inference, and not to say what may train.
    return [name for name in names if leaves[name].requires_grad] or names


def require_batches(calls: Sequence[Call]) -> None:
    if len(calls) < 2:
        raise ValueError("a recovery needs two batches or more, as some are held out. Pass more.")


def _split(given: Sequence[Call], own: Sequence[Call]) -> tuple[list[Call], list[Call], list[Call]]:
    """The calls of each kind to train on, and some of both to hold out, in turns."""
    require_batches([*given, *own])
    generator, kept, held = torch.Generator().manual_seed(0), [], []
    for calls in map(ordered_by_content, (given, own)):
        mixed = [calls[at] for at in torch.randperm(len(calls), generator=generator, device="cpu")]
        count = min(_MOST_HELD_OUT, max(int(len(calls) > 1), len(calls) // _HELD_OUT))
        kept.append(mixed[count:])
        held.append(mixed[:count])
    held_out = [call for pair in itertools.zip_longest(*held) for call in pair if call]
    return kept[0], kept[1], held_out or [kept[1].pop()]


def _shuffled(
    calls: list[Call], write: Callable[[int], list[Call]] | None, clock: _Clock, seed: int
) -> Iterator[Call]:
    """The calls over and over. A model that writes adds new text to each later round, given time."""
    generator, fresh = torch.Generator().manual_seed(seed), list[Call]()
    for round in itertools.count(1):
        began = clock.elapsed()
        mixed = [*calls, *fresh]
        order = torch.randperm(len(mixed), generator=generator, device="cpu")
        yield from (mixed[at] for at in order[: 2 * len(fresh) or None])
        if write is not None and clock.left() > 4 * (clock.elapsed() - began):
            calls, fresh = mixed, write(round)
