"""The model that a smaller one was cut from, as the one whose outputs a solver follows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from sparsefn.models.batches import Call
from sparsefn.models.layer_call import LayerCall
from sparsefn.models.runner import Runner
from sparsefn.models.tap import Trace


class Origin(NamedTuple):
    """The original's layer that one of the smaller model stands for, and which outputs, if not all."""

    name: str
    outputs: Tensor | None = None


@dataclass(frozen=True)
class Original:
    """A larger model, and how the layers of a smaller one correspond to its own.

    Attributes:
        runner: runs it. Its module is in eval mode.
        partners: its `residual_partners`.
        origins: by the smaller model's names.
    """

    runner: Runner
    partners: Mapping[str, str]
    origins: Mapping[str, Origin]

    def in_names_of(self, smaller: Runner, partners: Mapping[str, str]) -> Runner:
        """A runner to go in lockstep with `smaller`, whose `residual_partners` these are."""
        streams = {
            self.partners[origin.name]: Origin(partners[name], origin.outputs)
            for name, origin in self.origins.items()
            if name in partners and origin.name in self.partners
        }
        own = self.runner
        return _Renamed(own.model, own.load, {}, own.device, smaller.rough, self.origins, streams)


@dataclass(frozen=True)
class _Renamed(Runner):
    """It pauses under the smaller model's names, and says what each of those layers should give.

    Attributes:
        streams: by the label of each residual stream, the smaller model's label and features.
    """

    origins: Mapping[str, Origin] = field(default_factory=dict)
    streams: Mapping[str, Origin] = field(default_factory=dict)

    def forward(
        self,
        call: Call,
        trace: Trace | None = None,
        watched: Collection[str] = (),
        pause: Callable[[LayerCall], None] | None = None,
        *,
        opens_attention: bool = False,
    ) -> Any:
        names = {self.origins[name].name: name for name in watched if name in self.origins}

        def relabel(operation: str, label: str | None, operands: list[Tensor], out: Any) -> None:
            assert trace is not None
            stream, outputs = self.streams.get(label or "", (label and f"original {label}", None))
            trace(operation, stream, operands, out if outputs is None else out[..., outputs])

        def rename(layer: LayerCall) -> None:
            assert pause is not None
            name = names[layer.name]
            pause(layer._replace(name=name, wanted=self._wanted(layer, self.origins[name])))

        return super().forward(call, trace and relabel, names, pause and rename)

    def _wanted(self, layer: LayerCall, origin: Origin) -> Callable[[], Tensor | None]:
        def rows() -> Tensor | None:
            found = layer.output_rows(self.rough)
            return found if found is None or origin.outputs is None else found[:, origin.outputs]

        return rows
