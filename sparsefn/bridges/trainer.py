"""A callback for the `Trainer` of transformers."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import gather_full, shard_like
from sparsefn.base.trees import Leaves, Tree, map_tensors
from sparsefn.bridges.attach import Handle
from sparsefn.core.link import pass_update
from sparsefn.core.phases import chain_masks
from sparsefn.core.transform import Transform
from sparsefn.models.huggingface import has_adapters
from sparsefn.recipes.recipe import Recipe
from sparsefn.storage.files import load, save

_FILE, _WEIGHTS = "sparsefn.safetensors", "sparsefn-weights.safetensors"


class Compression(TrainerCallback):
    """Runs a chain or a recipe inside a `Trainer`: `Compression(recipe).add_to(trainer)`.

    Its state goes into each checkpoint, and its metrics into each log.

    Args:
        plan: a chain with no optimizer, or a recipe.
        example: one batch, for links that must see the model run.
        **options: for `recipe.build`, such as `teacher=`.

    Attributes:
        handle: that of `sf.attach`, once training has begun.
    """

    def __init__(self, plan: Transform | Recipe, *, example: Any = None, **options: Any) -> None:
        self.plan, self.example, self.options = plan, example, options
        self.handle: Handle | None = None
        self._resumed: Any = None
        self._added = False

    def add_to(self, trainer: Any) -> Compression:
        """Adds this callback to a trainer, ahead of the loggers so that they get its metrics.

        Args:
            trainer: a `transformers.Trainer` that has not begun to train.

        Returns:
            This callback.
        """
        trainer.callback_handler.callbacks.insert(0, self)
        train, compute_loss, save_model = trainer.train, trainer.compute_loss, trainer.save_model
        self._added = True

        @functools.wraps(train)
        def noting_checkpoint(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            self._resumed = resume_from_checkpoint  # which no callback is told
            return train(resume_from_checkpoint, *args, **kwargs)

        @functools.wraps(compute_loss)
        def with_terms(*args: Any, **kwargs: Any) -> Any:
            result = compute_loss(*args, **kwargs)
            if self.handle is None:
                return result
            share = _share(trainer, kwargs.get("num_items_in_batch"))
            if isinstance(result, tuple):
                return self.handle.loss(result[0], share), *result[1:]
            return self.handle.loss(result, share)

        # `on_save` is not called for a just-in-time checkpoint, and for others only after old ones are gone.
        @functools.wraps(save_model)
        def with_state(output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
            if (
                output_dir
                and Path(output_dir).name == _checkpoint(trainer.args, trainer.state).name
            ):
                self._save(Path(output_dir), trainer.args.should_save)
            save_model(output_dir, *args, **kwargs)

        trainer.train, trainer.compute_loss = noting_checkpoint, with_terms
        trainer.save_model = with_state
        return self

    def finalize(self, *, partial: bool = False, infinite: Selector | None = None) -> Tree:
        """Calls `sf.finalize` on the trained model.

        Args:
            partial: ship things as they stand, though a schedule has not finished.
            infinite: parameters that hold infinities on purpose.

        Returns:
            The tree to save or export.
        """
        if self.handle is None:
            raise ValueError("there is nothing to finalize before trainer.train()")
        return self.handle.finalize(partial=partial, infinite=infinite)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._added:
            raise ValueError(
                "add this callback with Compression(recipe).add_to(trainer), not in callbacks="
            )
        if self.handle is not None:
            self.handle.detach()
        model, tx = given["model"], self.plan
        if isinstance(tx, Recipe):
            tx = tx.build(
                model, **{"steps_per_epoch": _steps_per_epoch(args, given), **self.options}
            )
        constant = args.lr_scheduler_type == "constant" and _is_constant(given["lr_scheduler"])
        self.handle = Handle(
            tx,
            model,
            given["optimizer"],
            example=self.example,
            seed=args.seed,
            constant_scheduler=constant,
            loss_in_output=False,
        )
        if state.global_step:
            named = not isinstance(self._resumed, bool | None)
            self._load(Path(self._resumed) if named else _checkpoint(args, state))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> None:
        if self.handle is not None and "loss" in logs:
            found = {key: value for key, value in self.handle.metrics().items() if key != "step"}
            logs.update(found)
            state.log_history[-1].update(found)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._load(Path(state.best_model_checkpoint))

    def _save(self, folder: Path, writes: bool) -> None:
        saved = self.handle and map_tensors(
            gather_full, self.handle.state_dict()
        )  # all ranks take part
        weights = map_tensors(gather_full, self._unsaved_weights())
        if saved and writes:
            save(folder / _FILE, saved)
            if weights:
                save(folder / _WEIGHTS, weights)
            if isinstance(self.plan, Recipe):
                self.plan.save(folder)

    def _unsaved_weights(self) -> Leaves:
        """The weights whose masks move, if Trainer saves only PEFT's adapters."""
        handle = self.handle
        if handle is None or not has_adapters(handle.model):
            return {}
        moving = {key: k for key, k in handle.tx.links.items() if k.update is not pass_update}
        return {
            n: handle.model.get_parameter(n).detach() for n in chain_masks(moving, handle.state)
        }

    def _load(self, folder: Path) -> None:
        if not (folder / _FILE).exists():
            raise FileNotFoundError(
                f"{folder} has no {_FILE}, so its masks and scales are unknown. Resume from a checkpoint "
                "that was written with this callback, or load the weights and start a new run."
            )
        assert self.handle is not None
        for name, leaf in load(folder / _WEIGHTS).items() if (folder / _WEIGHTS).exists() else ():
            own = self.handle.model.get_parameter(name).detach()
            own.copy_(shard_like(leaf.to(own.device), own))
        self.handle.load_state_dict(load(folder / _FILE))


def _share(trainer: Any, items: Any) -> float:
    """Trainer divides the loss among an update's micro-batches, unless it takes that to be done."""
    scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if scaled is None:
        scaled = trainer.compute_loss_func or (
            trainer.model_accepts_loss_kwargs and items is not None
        )
    return 1 / getattr(trainer, "current_gradient_accumulation_steps", 1) if scaled else 1.0


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _steps_per_epoch(args: Any, given: dict[str, Any]) -> int | None:
    try:
        return math.ceil(len(given["train_dataloader"]) / int(args.gradient_accumulation_steps))
    except TypeError:  # a stream has no length
        return None


def _is_constant(scheduler: Any) -> bool:
    rules = getattr(getattr(scheduler, "scheduler", scheduler), "lr_lambdas", [None])
    return all(rule is not None and rule(0) == rule(1) == rule(10**9) == 1 for rule in rules)
