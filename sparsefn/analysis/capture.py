"""`capture`: the weights and activations of layers themselves, in memory or as files."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsefn.analysis.arguments import Sides, model_calls, runner_for, sites_of
from sparsefn.base.outputs import check_writable, holds_data
from sparsefn.base.selectors import Selector
from sparsefn.base.trees import Tree
from sparsefn.storage.files import save

_WEIGHTS = "weights.safetensors"


class _FileInTheWay(FileExistsError, ValueError):
    """A refusal, which callers may also catch as the `FileExistsError` that it is."""


def capture(
    model: nn.Module,
    batches: Iterable[Any],
    where: Selector | None = None,
    *,
    tree: Tree = None,
    at: Sides = "both",
    folder: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Records the weights of layers, and their activations on every batch.

    Args:
        model: the module, which runs in eval mode. Padding under an `attention_mask` is left out.
        batches: an iterable of the model's inputs, as for `sf.oneshot`. It is read once.
        where: a selector of weights. By default it is `sf.weights(model)`.
        tree: parameters, or what `sf.finalize` returned, to run in place of the model's own weights.
        at: "inputs", "outputs" or "both".
        folder: write there in place of keeping it all in memory: "weights.safetensors", and a file for
            each call of the model. `sf.load` reads them. No existing file is replaced.

    Returns:
        Each weight by name, and a list of activations under names such as "fc.weight:input". A padded
        batch gives an entry for each length of its rows. With `folder`, it is `{"files": paths}`.

    >>> found = sf.analysis.capture(torch.nn.Linear(4, 2), [torch.randn(3, 4)])
    >>> found["weight:output"][0].shape
    torch.Size([3, 2])
    """
    sites, runner = sites_of(model, where, at), runner_for(model, tree)
    if folder is not None:
        _require_room(Path(folder))
    names = dict.fromkeys(name.rpartition(":")[0] for name in sites)
    weights = {name: runner.load(name).cpu().clone() for name in names}
    kept: dict[str, list[Tensor]] = collections.defaultdict(list)

    def keep(name: str, values: Tensor) -> Tensor:
        kept[name].append(values.to("cpu", copy=True))
        return values

    runner = runner.watching({site: functools.partial(keep, name) for name, site in sites.items()})
    files = []
    for count, call in enumerate(model_calls(model, batches, "Capturing")):
        runner.run(call)
        if folder is not None:
            files.append(_save_new(Path(folder, f"call-{count:06}.safetensors"), dict(kept)))
            kept.clear()
    if folder is None:
        return {**weights, **kept}
    # The weights go last, so that a call with bad batches leaves nothing in the way of the next.
    return {"files": [_save_new(Path(folder, _WEIGHTS), weights), *files]}


def _require_room(folder: Path) -> None:
    for path in (*folder.glob("call-*.safetensors"), folder / _WEIGHTS):
        _require_unused(path)
    check_writable(folder)


def _require_unused(path: Path) -> None:
    """`sf.save` would replace any file that it wrote, and that may be the user's model."""
    if holds_data(path):
        raise _FileInTheWay(f"{path} exists, and a capture replaces no file. Name another folder.")


def _save_new(path: Path, tree: Tree) -> Path:
    _require_unused(path)
    save(path, tree)
    return path
