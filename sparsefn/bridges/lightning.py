"""A callback for Lightning."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Tree, map_tensors
from sparsefn.bridges.attach import Handle
from sparsefn.bridges.host import parameters_of
from sparsefn.core.transform import Transform
from sparsefn.recipes.recipe import Recipe


class Compression(Callback):
    """Runs a chain or a recipe inside Lightning's `Trainer(callbacks=[Compression(recipe)])`.

    Its state goes into each checkpoint, and its metrics to the loggers.

    Args:
        plan: a chain with no optimizer, or a recipe.
        submodule: the part of the `LightningModule` whose names the chain uses, such as "model".
        example: one batch, for links that must see the model run.
        **options: for `recipe.build`, such as `teacher=`.

    Attributes:
        handle: that of `sf.attach`, once training has begun.
    """

    def __init__(
        self, plan: Transform | Recipe, submodule: str = "", *, example: Any = None, **options: Any
    ) -> None:
        self.plan, self.submodule, self.example, self.options = plan, submodule, example, options
        self.handle: Handle | None = None
        self._saved: Mapping[str, Any] | None = None
        self._steps_per_epoch: int | None = None

    def finalize(self, *, partial: bool = False, infinite: Selector | None = None) -> Tree:
        """Calls `sf.finalize` on the trained model.

        Args:
            partial: ship things as they stand, though a schedule has not finished.
            infinite: parameters that hold infinities on purpose.

        Returns:
            The tree to save or export.
        """
        if self.handle is None:
            raise ValueError("there is nothing to finalize before trainer.fit()")
        return self.handle.finalize(partial=partial, infinite=infinite)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self.handle is not None:
            self._saved = self._saved or (self.handle.state_dict() if trainer.global_step else None)
        if trainer.global_step and not self._saved:
            raise ValueError(
                "the checkpoint was written without this callback, so its masks and scales are unknown. "
                "Load the weights and start a new run."
            )
        steps = trainer.num_training_batches / trainer.accumulate_grad_batches
        self._steps_per_epoch = math.ceil(steps) if math.isfinite(steps) else None
        handle = self._attach(module, self._own_optimizers(trainer, module))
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
            "handle": map_tensors(gather_full, self.handle.state_dict())
            if self.handle
            else self._saved,
            "recipe": recipe,
            "steps_per_epoch": self._steps_per_epoch,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._steps_per_epoch = state_dict["handle"], state_dict["steps_per_epoch"]

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_end(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        """A checkpoint that was loaded and not trained from is put in force all the same."""
        if self.handle is not None and not self._saved:
            self.handle.apply_masks()  # another callback may have swapped in an average
        if self._saved:
            with torch.inference_mode(False):
                self._attach(module, torch.optim.SGD(module.parameters()), schedules=False)

    def _own_optimizers(self, trainer: Any, module: Any) -> list[Any]:
        """Those that train the submodule. A GAN's other half has its own."""
        leaves = set(module.get_submodule(self.submodule).parameters())
        return [one for one in trainer.optimizers if not leaves.isdisjoint(parameters_of(one))]

    def _attach(self, module: Any, optimizer: Any, **options: Any) -> Handle:
        if self.handle is not None:
            self.handle.detach()
        model, tx = module.get_submodule(self.submodule), self.plan
        if isinstance(tx, Recipe):
            given = {"steps_per_epoch": self._steps_per_epoch, **self.options, **options}
            tx = tx.build(model, **given)
        self.handle = Handle(tx, model, optimizer, example=self.example)
        if self._saved:
            self.handle.load_state_dict(self._saved)
        self._saved = None
        return self.handle


def _with_chain(training_step: Any, handle: Handle) -> Any:
    @functools.wraps(training_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        with handle.scope():
            out = training_step(*args, **kwargs)
        if isinstance(out, Tensor):
            return handle.loss(out)
        return None if out is None else {**out, "loss": handle.loss(out["loss"])}

    return step
