"""torch runs a recurrent layer as one call. This gives the same results from products that can be seen.

In each layer and direction, `weight_ih` multiplies the whole sequence at once, with the batch first.
`weight_hh`, and an LSTM's projection `weight_hr`, multiply one step at a time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor, Tensor, "Tensor | None"], Tensor]
"""Computes `F.linear(input, weight, bias)`."""
State = tuple[Tensor, ...]
"""The hidden state, and then an LSTM's cell state."""
RECURRENT_WEIGHT = re.compile(r"\bweight_(ih|hh|hr)(_l\d+)?(_reverse)?")
"""What torch names the matrices of a recurrent layer."""

_KINDS = {
    kind + suffix: kind
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for suffix in ("", "_cell")
}
_OPTIONS = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_CELL = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")
_PADDED = ("input", *_OPTIONS, "batch_first")
_PACKED = ("data", "batch_sizes", *_OPTIONS)


class CellWeights(NamedTuple):
    """The parameters of one layer in one direction."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


class Recurrence(NamedTuple):
    """A call of a recurrent layer, or of a cell, with its arguments decoded.

    Attributes:
        kind: "lstm", "gru", "rnn_tanh" or "rnn_relu".
        state: the first state. Each part is `[layers * directions, batch, features]`, but for a cell.
        cells: for each layer, its forward weights and then any backward ones.
        is_cell: the call is one step, as that of `nn.LSTMCell` is.
        dropout: what is dropped between layers. It is 0 in eval mode.
        batch_sizes: for a packed sequence, the number of rows of `input` at each step.
    """

    kind: str
    input: Tensor
    state: State
    cells: list[CellWeights]
    is_cell: bool = False
    directions: int = 1
    dropout: float = 0.0
    batch_first: bool = False
    batch_sizes: Tensor | None = None

    @property
    def weights(self) -> list[Tensor]:
        """The matrices among the parameters."""
        found = [(cell.weight_ih, cell.weight_hh, cell.weight_hr) for cell in self.cells]
        return [weight for three in found for weight in three if weight is not None]

    def run(self, linear: Linear = F.linear) -> Any:
        """What torch's own call returns, with each product taken by `linear`."""
        if self.is_cell:
            (cell,) = self.cells
            gates = linear(self.input, cell.weight_ih, cell.bias_ih)
            state = step(self.kind, cell, gates, self.state, linear)
            return state if self.kind == "lstm" else state[0]
        time_first = self.batch_sizes is None and not self.batch_first
        x = self.input.transpose(0, 1) if time_first else self.input
        last_states = []
        for first in range(0, len(self.cells), self.directions):
            x = F.dropout(x, self.dropout) if first and self.dropout else x
            scans = [self._scan(first + at, x, linear) for at in range(self.directions)]
            x = torch.cat([outputs for outputs, _ in scans], -1)
            last_states += [state for _, state in scans]
        if self.batch_sizes is None:  # torch's output has time first in memory
            x = x.transpose(0, 1).contiguous()
            x = x if time_first else x.transpose(0, 1)
        return x, *(torch.stack(parts) for parts in zip(*last_states, strict=True))

    def _scan(self, at: int, x: Tensor, linear: Linear) -> tuple[Tensor, State]:
        """The outputs and the last state of one layer in one direction."""
        cell, state = self.cells[at], tuple(part[at] for part in self.state)
        order = -1 if at % self.directions else 1
        gates, outputs = linear(x, cell.weight_ih, cell.bias_ih), []
        if self.batch_sizes is None:
            for now in gates.unbind(1)[::order]:
                state = step(self.kind, cell, now, state, linear)
                outputs.append(state[0])
            return torch.stack(outputs[::order], 1), state
        for now in gates.split_with_sizes(self.batch_sizes.tolist())[::order]:
            rows = len(now)  # the longest sequences come first, and the others keep their state
            new = step(self.kind, cell, now, tuple(part[:rows] for part in state), linear)
            state = tuple(torch.cat([a, b[rows:]]) for a, b in zip(new, state, strict=True))
            outputs.append(new[0])
        return torch.cat(outputs[::order]), state


def step(kind: str, cell: CellWeights, from_input: Tensor, state: State, linear: Linear) -> State:
    """The next state. `from_input` is this step's input times `weight_ih`, with its bias."""
    from_hidden = linear(state[0], cell.weight_hh, cell.bias_hh)
    if kind == "gru":
        (reset, update, new), hidden = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        new = (new + (reset + hidden[0]).sigmoid() * hidden[2]).tanh()
        return (new + (update + hidden[1]).sigmoid() * (state[0] - new),)
    gates = from_input + from_hidden
    if kind != "lstm":
        return (gates.tanh() if kind == "rnn_tanh" else gates.relu(),)
    admit, forget, new, emit = gates.chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    out = emit.sigmoid() * memory.tanh()
    return out if cell.weight_hr is None else linear(out, cell.weight_hr, None), memory


def decode_recurrence(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Recurrence | None:
    """The call, or None if it is not that of a recurrent layer or a cell."""
    operation = getattr(func, "__name__", "")
    if (kind := _KINDS.get(operation)) is None:
        return None
    is_packed = "batch_sizes" in kwargs or (len(args) > 3 and isinstance(args[3], list | tuple))
    names = _CELL if kind != operation else _PACKED if is_packed else _PADDED
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    x, state = given[names[0]], tuple(given["hx"]) if kind == "lstm" else (given["hx"],)
    if kind != operation:
        cell = CellWeights(given["w_ih"], given["w_hh"], given.get("b_ih"), given.get("b_hh"))
        return Recurrence(kind, x, state, [cell], is_cell=True)
    directions, params = 1 + given["bidirectional"], list(given["params"])
    size = len(params) // (given["num_layers"] * directions)
    own = [params[at : at + size] for at in range(0, len(params), size)]
    no_biases = [] if given["has_biases"] else [None, None]
    return Recurrence(
        kind,
        x,
        state,
        [CellWeights(*one[:2], *no_biases, *one[2:]) for one in own],
        directions=directions,
        dropout=given["dropout"] if given["train"] else 0.0,
        batch_first=given.get("batch_first", False),
        batch_sizes=given.get("batch_sizes"),
    )
