"""Reading layers' outputs as a function runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Leaves, Tree, tensors
from sparsefn.base.validation import format_names
from sparsefn.models.tap import Tap

T = TypeVar("T")


def layer_outputs(fn: Callable[..., T], where: Selector) -> Callable[..., tuple[T, Leaves]]:
    """Makes a function also return the outputs of some layers, as for layer-wise distillation.

    Args:
        fn: `fn(params, *args, **kwargs)`, which runs a model on `params`.
        where: the weights of the linear and convolution layers to read.

    Returns:
        A function with the same arguments. It returns what `fn` does, and each layer's output by the
        name of its weight. A layer that runs several times gives its last.

    >>> run = sf.losses.layer_outputs(lambda params, x: (x @ params["w"].T).relu(), "w")
    >>> run({"w": -torch.eye(2)}, torch.ones(2))
    (tensor([0., 0.]), {'w': tensor([-1., -1.])})
    """

    def capturing(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[T, Leaves]:
        weights, found = tensors(params), {}  # type: Leaves, Leaves

        def keep(name: str, output: Tensor) -> Tensor:
            found[name] = output
            return output.clone()  # the model may go on to change it in place

        names = select_weights(where, weights)
        hooks = {f"{name}:output": functools.partial(keep, name) for name in names}
        out = Tap(weights, hooks).run(fn, params, *args, **kwargs)
        if unseen := [name for name in names if name not in found]:
            raise ValueError(
                f"the outputs of {format_names(unseen)} were never seen. Leave them out."
            )
        return out, found

    return capturing
