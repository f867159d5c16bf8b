"""A callback for Lightning."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor

from sparsefn.bridges.attach import Handle
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Tree
from sparsefn.recipes.recipe import Recipe


class Compression(Callback):
    """Runs a chain or a recipe inside Lightning's `Trainer(callbacks=[Compression(recipe)])`.

    Its state goes into each checkpoint, and its metrics to the loggers. Further keywords go to
    `recipe.build`.

    Args:
        submodule: the part of the `LightningModule` whose names the chain uses, such as "model".
    """

    def __init__(
        self, plan: Transform | Recipe, submodule: str = "", *, example: Any = None, **options: Any
    ) -> None:
        self.plan, self.submodule, self.example, self.options = plan, submodule, example, options
        self.handle: Handle | None = None
        self._saved: Mapping[str, Any] | None = None

    def finalize(self, *, partial: bool = False) -> Tree:
        if self.handle is None:
            raise ValueError("there is nothing to finalize before trainer.fit()")
        return self.handle.finalize(partial=partial)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise ValueError(
                "this callback needs one optimizer. Call sf.attach on the one that compresses."
            )
        if self.handle is not None:
            self._saved = self._saved or (self.handle.state_dict() if trainer.global_step else None)
            self.handle.detach()
        model, tx = module.get_submodule(self.submodule), self.plan
        if isinstance(tx, Recipe):
            steps = trainer.num_training_batches / trainer.accumulate_grad_batches
            known = math.ceil(steps) if math.isfinite(steps) else None
            tx = tx.build(model, **{"steps_per_epoch": known, **self.options})
        self.handle = handle = Handle(tx, model, trainer.optimizers[0], example=self.example)
        if self._saved:
            handle.load_state_dict(self._saved)
        elif trainer.global_step:
            raise ValueError(
                "the checkpoint was written without this callback, so its masks and scales are unknown. "
                "Load the weights and start a new run."
            )
        self._saved = None
        if module.automatic_optimization:
            module.training_step = _with_chain(type(module).training_step.__get__(module), handle)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.handle is not None and trainer.global_step % max(1, trainer.log_every_n_steps) == 0:
            found = {
                key: float(value) for key, value in self.handle.metrics().items() if key != "step"
            }
            for logger in trainer.loggers:
                logger.log_metrics(found, trainer.global_step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        vars(module).pop("training_step", None)

    def state_dict(self) -> dict[str, Any]:
        recipe = self.plan.to_yaml() if isinstance(self.plan, Recipe) else None
        return {
            "handle": self.handle.state_dict() if self.handle else self._saved,
            "recipe": recipe,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["handle"]


def _with_chain(training_step: Any, handle: Handle) -> Any:
    @functools.wraps(training_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        with handle.scope():
            out = training_step(*args, **kwargs)
        if isinstance(out, Tensor):
            return handle.loss(out)
        return None if out is None else {**out, "loss": handle.loss(out["loss"])}

    return step
