"""The parts of a mixture of experts, and a copy of the model with only some of its experts."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.trees import child_name
from sparsefn.models.isolation import own_tensors
from sparsefn.models.language_model import mixtures, router_names
from sparsefn.models.state import copy_with
from sparsefn.pruning.depth import handed_on
from sparsefn.slimming.blueprints import is_described
from sparsefn.torch_compat.modules import child_table

_COUNT = re.compile(r"(?!.*(per_tok|shared|selected|group|zero))(\w+_)?(n|num)_(\w+_)?experts")
_CHOSEN = re.compile(r"(moe_)?(top_?)?k(_experts)?|\w*experts_per_tok\w*|num_selected_experts")
_GROUPS = re.compile(r"(n|num)_(expert_)?groups?")


@dataclass(frozen=True)
class Mixture:
    """A block that takes one tensor, and routes its tokens. Names are those within the block.

    Attributes:
        router: the matrix with a row for each expert.
        biases: the other tensors beside it, with one number for each expert.
    """

    block: nn.Module
    count: int
    router: str
    biases: tuple[str, ...]

    @property
    def experts(self) -> nn.Module:
        return self.block.get_submodule("experts")

    @property
    def groups(self) -> int:
        """The number of equal groups that the router first chooses among."""
        found = [value for _, value in _integers(self.block, _GROUPS) if self.count % value == 0]
        return found[0] if found else 1

    @property
    def writers(self) -> list[str]:
        """The last matrix of the experts, or of each, and its bias."""
        is_list = isinstance(self.experts, nn.ModuleList | nn.ModuleDict)
        experts = self.experts.named_children() if is_list else [("", self.experts)]
        found = []
        for key, expert in experts:
            leaves = dict(expert.named_parameters(child_name("experts", key).rstrip(".")))
            matrices = [n for n, x in leaves.items() if x.ndim > 1 and "bias" not in n]
            last = next((name for name in matrices if "down" in name), matrices[-1])
            found += [name for name in leaves if name.startswith(last.removesuffix("weight"))]
        return found

    @contextlib.contextmanager
    def watching_inputs(self, keep: Callable[[Tensor], None]) -> Iterator[None]:
        """Inside, `keep` gets the block's input as `[tokens, features]` whenever the model runs."""
        if isinstance(self.block, _Routed):
            with self.block.watching_inputs(keep):
                yield
            return

        def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
            keep(handed_on(*args, **kwargs).flatten(0, -2))

        with self.block.register_forward_pre_hook(hook, with_kwargs=True):
            yield


class _Routed(nn.Module):
    """The router and the experts of a layer that holds more, as a block that takes both inputs."""

    def __init__(self, layer: nn.Module, router: str) -> None:
        super().__init__()
        self.experts, self.key = layer.get_submodule("experts"), router
        self.add_module(router, layer.get_submodule(router))

    def forward(self, both: Tensor) -> Any:
        scored, x = both[0].chunk(2, 1)
        out = self.get_submodule(self.key)(scored)
        chosen = next(one for one in out if not one.is_floating_point())
        weights = [one for one in out if one.is_floating_point() and one.shape == chosen.shape]
        return self.experts(x, chosen, weights[-1])

    @contextlib.contextmanager
    def watching_inputs(self, keep: Callable[[Tensor], None]) -> Iterator[None]:
        inputs: list[Tensor] = []

        def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
            inputs.append(handed_on(*args, **kwargs).flatten(0, -2))
            if module is self.experts:
                keep(torch.cat(inputs[-2:], 1))
                inputs.clear()

        with contextlib.ExitStack() as hooks:
            for part in self.children():
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
            yield


def find_mixtures(model: nn.Module) -> dict[str, Mixture]:
    """Those that choose among several experts, by path. Raises if there are none."""
    found, routers = {}, router_names(model)
    for path, count in mixtures(model).items():
        block = model.get_submodule(path)
        leaves = {n: x for n, x in own_tensors(block).items() if not n.startswith("experts.")}
        scorers = [
            n for n, x in leaves.items() if child_name(path, n) in routers and len(x) == count
        ]
        if count < 2:
            continue
        if not scorers:
            raise ValueError(f"{path!r} has no matrix with a row for each expert, to route them.")
        router = min(scorers, key=lambda name: not re.match("router|gate", name))
        home = router.partition(".")[0]
        biases = tuple(
            name
            for name, leaf in leaves.items()
            if leaf.numel() == count and ("." not in name or name.startswith(f"{home}."))
        )
        takes = inspect.signature(block.forward).parameters
        block = _Routed(block, home) if "attention_mask" in takes else block
        found[path] = Mixture(block, count, router, biases)
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts to remove. A mixture is a block with a router "
            "and a module named `experts`."
        )
    return found


def keep_experts(model: nn.Module, kept: Mapping[str, list[int]]) -> nn.Module:
    """A copy with only these experts of each mixture. It shares the memory of all other leaves."""
    found, leaves = find_mixtures(model), {n: x.detach() for n, x in model.named_parameters()}
    own = own_tensors(model)
    for path, numbers in kept.items():
        mixture = found[path]
        stacked = [f"experts.{name}" for name, _ in mixture.experts.named_parameters(recurse=False)]
        for name in (mixture.router, *mixture.biases, *stacked):
            leaf = own[child_name(path, name)].detach()
            axis = leaf.shape.index(mixture.count)
            leaves[child_name(path, name)] = leaf.index_select(
                axis, leaf.new_tensor(numbers).long()
            )
        for name in set(mixture.writers) - set(stacked):  # they are rescaled in place
            leaves[child_name(path, name)] = leaves[child_name(path, name)].clone()
    smaller = copy_with(model, leaves)
    for path, numbers in kept.items():
        block = smaller.get_submodule(path)
        _keep_listed(block.get_submodule("experts"), numbers)
        scorer = block.get_submodule(found[path].router.rpartition(".")[0])
        if isinstance(scorer, nn.Linear):
            scorer.out_features = len(numbers)
    for path in {found[path].count: path for path in kept}.values():
        _recount(smaller, found[path], len(kept[path]))
    if is_described(model, list(kept)) and not is_described(smaller, list(kept)):
        raise ValueError(
            f"the config of {type(model).__name__} cannot describe it with fewer experts. Remove "
            "layers or channels instead."
        )
    return smaller


def _keep_listed(experts: nn.Module, numbers: list[int]) -> None:
    """The kept experts take the first keys of a list or a dict."""
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        table = child_table(experts)
        keys, members = list(table), list(table.values())
        table.clear()
        table.update(zip(keys, (members[number] for number in numbers), strict=False))


def _recount(model: nn.Module, mixture: Mixture, count: int) -> None:
    """Sets the number of experts, and lowers the number that a token chooses if need be."""
    searched = [value for _, value in _integers(mixture.block, re.compile("topk_group"))]
    most = count // mixture.groups * min([*searched, mixture.groups])
    configs = {id(one.config): one.config for one in model.modules() if "config" in vars(one)}
    for holder in (*model.modules(), *configs.values()):
        fields = {k: v for k, v in getattr(holder, "__dict__", {}).items() if type(v) is int}
        for key, value in fields.items():
            if _COUNT.fullmatch(key) and value == mixture.count:
                setattr(holder, key, count)
            elif _CHOSEN.fullmatch(key) and most < value <= mixture.count:
                setattr(holder, key, most)


def _integers(block: nn.Module, key: re.Pattern[str]) -> list[tuple[str, int]]:
    fields = (field for module in block.modules() for field in vars(module).items())
    return [(k, v) for k, v in fields if key.fullmatch(k) and type(v) is int and v > 0]
