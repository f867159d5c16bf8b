"""How far a compressed language model's predictions are from the dense one's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefn.base.progress import progress
from sparsefn.models.huggingface import head_parameters
from sparsefn.models.layer_call import decode_call
from sparsefn.models.lockstep import run_together
from sparsefn.models.runner import Runner
from sparsefn.models.weights import embedding_names, product_names

_MOST_LOGITS = 2**25  # that a model gives at once
_COMPARED_AT_ONCE = 2**21  # logits
_TOKENS_TOGETHER = 2**14  # whose activations are in memory while the weights pass by


class Predictor(NamedTuple):
    """A model in memory, and a function from its tokens to its logits."""

    model: Any
    logits: Callable[[Tensor], Tensor]

    @staticmethod
    def of(model: Any, runner: Runner | None = None) -> Predictor:
        """The model as it is, or as `runner` runs it."""

        def logits(ids: Tensor) -> Tensor:
            if runner is not None:
                return runner.run(((), {"input_ids": ids})).logits  # type: ignore[no-any-return]
            with torch.no_grad(), _FastProducts():
                return model(input_ids=ids.to(model.device)).logits  # type: ignore[no-any-return]

        return Predictor(model, logits)


@dataclass
class Tally:
    """Sums over the positions whose next token is known."""

    tokens: int = 0
    dense_loss: float = 0.0
    loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, dense: Tensor, small: Tensor, following: Tensor) -> None:
        """Takes in each model's logits at some positions, and the tokens that follow those."""
        if dense.shape != small.shape:
            raise ValueError(
                f"the dense model has {dense.shape[1]} tokens and the compressed one "
                f"{small.shape[1]}. Name the model that it was made from."
            )
        rows = max(1, _COMPARED_AT_ONCE // dense.shape[1])
        for at in range(0, len(following), rows):
            wanted = following[at : at + rows, None].to(dense.device)
            p, q = (x[at : at + len(wanted)].float().log_softmax(1) for x in (dense, small))
            self.tokens += len(wanted)
            self.dense_loss -= float(p.gather(1, wanted).sum())
            self.loss -= float(q.gather(1, wanted).sum())
            self.agreements += int((p.argmax(1) == q.argmax(1)).sum())
            self.divergence += float((p - q).masked_fill_(p.isneginf(), 0).mul_(p.exp()).sum())

    def row(self) -> dict[str, Any]:
        """The figures as a row of a table. The KL divergence is in nats a token."""
        losses = torch.tensor([self.dense_loss, self.loss], dtype=torch.float64) / self.tokens
        dense, small = losses.exp().tolist()
        return {
            "tokens": self.tokens,
            "dense_perplexity": dense,
            "perplexity": small,
            "kl": self.divergence / self.tokens,
            "top_token_agreement": self.agreements / self.tokens,
        }


def compare_loaded(
    dense: Predictor, small: Predictor, windows: Sequence[Tensor], title: str
) -> Tally:
    """Runs both models on each window in turn."""
    tally = Tally()
    for ids in progress(_rows(windows), title):
        vocabulary = dense.model.get_input_embeddings().weight.shape[0]
        size, following = max(1, _MOST_LOGITS // vocabulary), ids[0, 1:]
        for ours, theirs in zip(_logits(dense, ids, size), _logits(small, ids, size), strict=True):
            tally.add(ours, theirs, following[: len(ours)])
            following = following[len(ours) :]
    return tally


def compare_streamed(dense: Runner, small: Runner, windows: Sequence[Tensor], title: str) -> Tally:
    """Runs many windows through each layer of both models in turn, so that few weights are in memory."""
    tally, rows = Tally(), _rows(windows)
    waiting: dict[int, dict[int, Tensor]] = {}
    # A stop before the head would let all the windows' logits pile up.
    watched = _layers(dense.model) & _layers(small.model)

    def steps(group: list[Tensor]) -> Iterator[str]:
        def finish(call: int, version: int, out: Any) -> None:
            waiting.setdefault(call, {})[version] = out.logits[0]
            if len(waiting[call]) == 2:
                pair = waiting.pop(call)
                tally.add(pair[0], pair[1], group[call][0, 1:])

        calls: list[Any] = [((), {"input_ids": ids}) for ids in group]
        seen = set()
        for name in run_together([dense, small], calls, watched, finish):
            if name not in seen:
                seen.add(name)
                yield name

    size = max(1, _TOKENS_TOGETHER // max(map(torch.numel, rows)))
    groups = [rows[at : at + size] for at in range(0, len(rows), size)]
    layers = (name for group in groups for name in steps(group))
    for _ in progress(layers, title, len(groups) * len(watched)):
        pass
    return tally


def _rows(windows: Sequence[Tensor]) -> list[Tensor]:
    return [row for window in windows for row in window.split(1)]


def _layers(model: nn.Module) -> set[str]:
    heads = {leaf for path, layer in model.named_modules() for leaf in head_parameters(path, layer)}
    names = product_names(model) - embedding_names(model)
    return {name for name in names if model.get_parameter(name) not in heads}


def _logits(predictor: Predictor, ids: Tensor, size: int) -> Iterator[Tensor]:
    """The logits of one window, `size` positions at a time.

    The window runs once, and the head gets only a part of its input. For each other part the model
    runs on one token, with that part given to the head, so that whatever it does to its logits is done.
    """
    head, hidden = predictor.model.get_output_embeddings(), list[Tensor]()

    def give_part(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden.extend(() if hidden else args[:1])
        return hidden[0][:, at : at + size], *args[1:]

    for at in range(0, ids.shape[1], size):
        with contextlib.ExitStack() as hooks:
            if head is not None and ids.shape[1] > size:
                hooks.enter_context(head.register_forward_pre_hook(give_part, prepend=True))
            logits = predictor.logits(ids[:, :1] if at else ids)[0]
        yield from logits.split(size)
        if not hidden:  # all came at once
            return


class _FastProducts(TorchFunctionMode):
    """Runs each layer as calibration does: many CPUs are slow in a published model's bfloat16."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        layer = decode_call(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if layer is None else layer.run_fast()
