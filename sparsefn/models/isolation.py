"""Running a user's module on other tensors, or in eval mode, and leaving it as it was.

The module itself runs, not a copy, so its hooks and any `forward` set on an instance work as usual.

- Threads take turns on a module, in the order in which they arrive.
- Swapped tensors are visible only to the thread that swapped them in.
- Every change is recorded before it is made and undone in two nested `finally` blocks, because a
  KeyboardInterrupt may arrive during the first.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.validation import format_names
from sparsefn.torch_compat.modules import TENSOR_TABLES, buffer_table, cached_weights

T = TypeVar("T")
P = ParamSpec("P")

_TRAINING = operator.itemgetter("training")


def run_swapped(
    model: nn.Module, values: Mapping[str, Tensor], fn: Callable[[], T]
) -> tuple[T, dict[str, Tensor]]:
    """Calls `fn` while `model` holds `values`, which are named as its parameters and buffers are.

    Returns the result, and the tensors under those names afterwards: a layer may assign a new one.
    """

    def run(turn: _Turn) -> tuple[T, dict[str, Tensor]]:
        slots = _swap_in(model, values, turn)
        return fn(), {name: table[key] for name, (table, key) in slots.items()}

    return _take_turn(_Members.of(model), run)


def run_in_eval_mode(model: nn.Module, fn: Callable[[], T], training: bool = False) -> T:
    """Calls `fn` in eval mode with no gradients, then restores modes, buffers and the generator.

    With `training`, only the norms are in eval mode, and other layers are in training mode.
    """

    return in_eval_mode(model, training)(fn)


def in_eval_mode(model: nn.Module, training: bool = False) -> Callable[[Callable[[], T]], T]:
    """`run_in_eval_mode` for many short calls: the model's modules are listed only once."""
    members = _Members.of(model)

    def run(fn: Callable[[], T], turn: _Turn) -> T:
        _set_modes(members, training, turn)
        with torch.no_grad(), torch.random.fork_rng([]):
            return fn()

    return lambda fn: _take_turn(members, functools.partial(run, fn))


def _take_turn(members: _Members, run: Callable[[_Turn], T]) -> T:
    turn = _Turn(members)
    try:
        try:
            turn.begin()
            return run(turn)
        finally:
            turn.end()
    finally:
        turn.end()


def _never_compiled(fn: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler until it is in use."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        eager = torch.compiler.disable(fn) if torch.compiler.is_dynamo_compiling() else fn
        return eager(*args, **kwargs)

    return run


class _Members(NamedTuple):
    """A model's modules, by path.

    Attributes:
        claimed: the ids of those that a turn has sole use of.
        flags: the attributes of each module that keeps `training` among them.
        scripted: the other modules.
    """

    modules: dict[str, nn.Module]
    claimed: set[int]
    with_buffers: list[nn.Module]
    flags: list[dict[str, Any]]
    scripted: list[nn.Module]

    @staticmethod
    @_never_compiled
    def of(model: nn.Module) -> _Members:
        modules = dict(model.named_modules())
        # A layer with no tensors, such as an activation, may be shared by unrelated models.
        owners = list(filter(_has_tensors, modules.values()))
        with_buffers = [module for module in owners if len(buffer_table(module))]
        flags = [vars(module) for module in modules.values() if "training" in vars(module)]
        scripted = [module for module in modules.values() if "training" not in vars(module)]
        return _Members(modules, {id(model), *map(id, owners)}, with_buffers, flags, scripted)


_queue: dict[_Turn, None] = {}  # the turns that are running or waiting, oldest first


class _Turn:
    """One thread's sole use of a model's modules, and how to undo what it changed in them."""

    @_never_compiled
    def __init__(self, members: _Members) -> None:
        self.modules, self.claimed = members.modules, members.claimed
        self.thread = threading.get_ident()
        self.undo: list[Callable[[], Any]] = []
        self.running = threading.Lock()
        self.running.acquire()

    @_never_compiled
    def begin(self) -> None:
        _queue[self] = None
        turns = list(_queue)
        if not (earlier := turns[: turns.index(self)]):
            return
        wanted = self.claimed.difference(*(t.claimed for t in earlier if t.thread == self.thread))
        for other in earlier:
            while other in _queue and not wanted.isdisjoint(other.claimed):
                # The timeout serves if another waiter is interrupted while it holds the lock.
                if other.running.acquire(timeout=1):
                    other.running.release()

    @_never_compiled
    def end(self) -> None:
        """It may be interrupted anywhere and called again."""
        while self.undo:
            self.undo[-1]()
            self.undo.pop()
        if self in _queue:
            del _queue[self]
            self.running.release()

    def assign(self, table: Any, key: str, value: Any) -> None:
        self.undo.append(functools.partial(table.__setitem__, key, table[key]))
        table[key] = value


class _SwappedTable(dict[str, Any]):
    """Stands in for a module's dict of parameters or buffers. Other threads still see the real one.

    The dict's own entries are the swapped ones. Compiled code reads those, in whichever thread.
    """

    __slots__ = ("real", "swapped", "thread")

    def __init__(self, real: dict[str, Any], swapped: dict[str, Tensor]) -> None:
        super().__init__(real, **swapped)
        self.real, self.swapped, self.thread = real, swapped, threading.get_ident()

    def _visible(self) -> Any:
        return super() if threading.get_ident() == self.thread else self.real

    def __getitem__(self, key: str) -> Any:
        # The compiler cannot trace a test of the thread.
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() == self.thread:
            return dict.__getitem__(self, key)
        return self.real[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._visible().get(key, default)

    def items(self) -> Any:
        return self._visible().items()

    def values(self) -> Any:
        return self._visible().values()

    def __setitem__(self, key: str, value: Any) -> None:
        ours = threading.get_ident() == self.thread
        if ours or key not in self.swapped:
            super().__setitem__(key, value)
        if not ours or key not in self.swapped:
            self.real[key] = value

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        if key not in self.swapped:
            del self.real[key]

    def __reduce__(self) -> Any:  # a copy of the module gets a plain dict
        return dict, (list(self.items()),)


@_never_compiled
def _swap_in(
    model: nn.Module, values: Mapping[str, Tensor], turn: _Turn
) -> dict[str, tuple[Any, str]]:
    """Returns the table and the key at which each value now is."""
    tables = list(_tables(turn.modules))
    own = {prefix + key: leaf for _, _, prefix, table in tables for key, leaf in table.items()}
    if not values.keys() <= own.keys():  # a module that is registered twice has further names
        own = own_tensors(model)
    require_own_names(values, own)
    names = {id(own[name]): name for name in values}
    slots = {}
    for module, attribute, _, table in tables:
        found = {key: names[id(leaf)] for key, leaf in table.items() if id(leaf) in names}
        if not found:
            continue
        if cached := cached_weights(module):
            turn.undo.append(functools.partial(vars(module).update, cached))
        swapped = {key: values[name] for key, name in found.items()}
        if _can_stand_in(module, table):
            table = _SwappedTable(table, swapped)
            turn.assign(vars(module), attribute, table)
        else:
            for key, value in swapped.items():
                turn.assign(table, key, value)
        slots.update({name: (table, key) for key, name in found.items()})
    return slots


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters and buffers themselves, under every name that each has."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    return own


def require_own_names(names: Iterable[str], own: Mapping[str, Tensor | None]) -> None:
    if unknown := [name for name in names if own.get(name) is None]:
        raise ValueError(f"the model has no {format_names(unknown)}. Pass only its own leaves.")


def _tables(modules: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, str, str, Any]]:
    for path, module in modules.items():
        for attribute in TENSOR_TABLES:
            if table := vars(module)[attribute]:
                yield module, attribute, f"{path}." if path else "", table


def _has_tensors(module: nn.Module) -> bool:
    return any(map(vars(module).__getitem__, TENSOR_TABLES))


def _can_stand_in(module: nn.Module, table: Any) -> bool:
    """TorchScript reads its tensors in C++. A `forward` that is an object, as `sf.attach` sets, may
    hold on to the real table."""
    forward = vars(module).get("forward")
    return isinstance(table, dict) and (
        forward is None or isinstance(forward, (FunctionType, MethodType, functools.partial))
    )


@_never_compiled
def _set_modes(members: _Members, training: bool, turn: _Turn) -> None:
    # Not `model.eval()`: a module may override it to do what resetting the flag would not undo.
    if training:
        for module in members.modules.values():
            _set_mode(module, not hasattr(module, "running_mean"), turn)
    else:  # a one-shot run comes here at each layer, so each module must cost very little
        flags = list(itertools.compress(members.flags, map(_TRAINING, members.flags)))
        turn.undo.append(functools.partial(_set_flags, flags, True))
        _set_flags(flags, False)
        for module in members.scripted:
            _set_mode(module, False, turn)
    # A layer may assign a new buffer.
    held = [
        (table, *entry)
        for table in map(buffer_table, members.with_buffers)
        for entry in table.items()
    ]
    turn.undo.append(functools.partial(_put_back, held))


def _set_mode(module: nn.Module, mode: bool, turn: _Turn) -> None:
    if module.training != mode:
        turn.undo.append(functools.partial(setattr, module, "training", module.training))
        module.training = mode


def _set_flags(flags: list[dict[str, Any]], mode: bool) -> None:
    for attributes in flags:
        attributes["training"] = mode


def _put_back(held: list[tuple[Any, str, Tensor | None]]) -> None:
    for table, key, buffer in held:
        table[key] = buffer
