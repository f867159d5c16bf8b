import lightning
import peft
import pytest
import torch
import transformers as hf

import sparsefn as sf
from sparsefn.bridges import lightning as for_lightning
from sparsefn.bridges import trainer as for_trainer
from tests import architectures
from tests.support import assert_same, batch, mlp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
RECIPE = sf.recipes.load("""
unit: epochs
learning_rate: {linear: {start: 0.01, end: 0.002, steps: 2}}
chain:
- prune: {sparsity: 0.75, end: 1.5, every: 0.25, score: movement}
- quantize: {format: {integer: {bits: 8}}, activations: {integer: {bits: 8}}, scales: learned}
- activation_penalty: {strength: 1e-4}
""")


def hf_trainer(folder, plan=RECIPE, model=None, **options):
    model, logs = model or architectures.tiny("llama")[0], []
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": ids} for ids in architectures.tokens(16)]

    class Logger(hf.TrainerCallback):
        def on_log(self, args, state, control, **given):
            logs.append(dict(given["logs"]))

    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "num_train_epochs": 2,
        "lr_scheduler_type": "constant",
        "save_steps": 3,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(folder, **settings | options),
        train_dataset=rows,
        callbacks=[Logger()],
    )
    return (
        trainer,
        for_trainer.Compression(plan(model) if callable(plan) else plan).add_to(trainer),
        logs,
    )


def test_trainer_compresses_logs_and_resumes(tmp_path):
    trainer, whole, logs = hf_trainer(tmp_path / "whole")
    trainer.train()
    assert [row["sparsity"] for row in logs[5:8]] == [0.75] * 3
    assert logs[3]["learning_rate"] == pytest.approx(0.006)
    assert sf.recipes.load(tmp_path / "whole" / "checkpoint-3") == RECIPE
    trainer, resumed, _ = hf_trainer(tmp_path / "resumed")
    trainer.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-3"))
    assert_same(sf.dense(resumed.finalize()), sf.dense(whole.finalize()))


@pytest.mark.slow
def test_trainer_resumes_from_a_just_in_time_checkpoint(tmp_path):
    trainer, whole, _ = hf_trainer(tmp_path / "whole", save_strategy="no")
    trainer.train()
    trainer, _, _ = hf_trainer(tmp_path / "cut", save_strategy="no", enable_jit_checkpoint=True)
    (jit,) = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))

    class Preempt(hf.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **given):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 2

    trainer.add_callback(Preempt())
    trainer.train()
    assert trainer.state.global_step == 3
    trainer, resumed, _ = hf_trainer(tmp_path / "cut", save_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    assert_same(sf.dense(resumed.finalize()), sf.dense(whole.finalize()))


@pytest.mark.slow
def test_trainer_resumes_a_peft_model_whose_masks_move(tmp_path):
    def run(folder, resumed=None):
        model = peft.get_peft_model(architectures.tiny("llama")[0], peft.LoraConfig())
        tx = sf.sparse_evolution(sf.weights(model), 0.5, every=1, end=8)
        trainer, callback, _ = hf_trainer(folder, tx, model, gradient_checkpointing=False)
        trainer.train(resume_from_checkpoint=resumed)
        return sf.dense(callback.finalize())

    whole = run(tmp_path / "whole")
    assert_same(run(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-3")), whole)


def test_trainer_may_not_schedule_too(tmp_path):
    with pytest.raises(ValueError, match="lr_scheduler_type='constant'"):
        hf_trainer(tmp_path, lr_scheduler_type="linear")[0].train()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_accumulating_does_not_change_the_weight_of_distillation(smoothing, tmp_path):
    def first_loss(rows):
        torch.manual_seed(0)
        teacher = architectures.tiny("llama")[0]
        torch.nn.init.normal_(teacher.lm_head.weight)
        trainer, _, logs = hf_trainer(
            tmp_path,
            lambda model: sf.distill(model, teacher),
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=16 // rows,
            label_smoothing_factor=smoothing,
            max_steps=1,
        )
        trainer.train()
        return logs[0]["loss"]

    assert first_loss(4) == pytest.approx(first_loss(16), 1e-4)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, given, index):
        return (self.net(given[0]) - given[1]).square().mean()

    def predict_step(self, given):
        return self.net(given[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(folder, resumed=None):
    callback = for_lightning.Compression(RECIPE, "net")
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        logger=lightning.pytorch.loggers.CSVLogger(folder, version=0),
        callbacks=[
            callback,
            lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader([batch(index) for index in range(8)], batch_size=None)
    trainer.fit(Regression(), loader, ckpt_path=resumed)
    return sf.dense(callback.finalize())


def test_lightning_compresses_logs_and_resumes(tmp_path):
    whole = fit(tmp_path / "whole")
    assert sf.sparsity(whole) >= 0.75
    assert "target_sparsity" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert_same(fit(tmp_path / "resumed", tmp_path / "whole" / "epoch=0.ckpt"), whole)
    assert_same(fit(tmp_path / "finished", last := tmp_path / "whole" / "epoch=1.ckpt"), whole)
    callback = for_lightning.Compression(RECIPE, "net")
    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[callback])
    (out,) = trainer.predict(Regression(), iter([batch()]), ckpt_path=last)
    shipped = sf.apply(
        lambda params: sf.call(mlp(), params, {}, batch()[0])[0], callback.finalize()
    )
    assert_same(out, shipped())
