"""Fine-tunes a pruned and quantized folder, and shows what is left of the compression.

SmolLM2 is solved to 2:4 and 4 bits and exported. That folder is then trained under Trainer, once with
sf.lora and once with PEFT, exported again, and read back.

    python -m benchmarks.going_on TRAINING_TEXT TEST_TEXT [--steps 20] [--calls 16]
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import sparsefn as sf
from sparsefn.bridges.trainer import Compression

NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256


def windows(tokenizer, path, count):
    ids = tokenizer(Path(path).read_text("utf-8")[:600_000], verbose=False).input_ids
    whole = torch.tensor(ids).split(LENGTH)[:-1]
    return [whole[at * len(whole) // count][None] for at in range(count)]


def trainer_for(model, rows, folder, rate):
    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, max_steps=len(rows), learning_rate=rate, **options
    )
    data = [{"input_ids": ids[0], "labels": ids[0]} for ids in rows]
    return transformers.Trainer(model, arguments, train_dataset=data)


def main(given, scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    rows = windows(tokenizer, given.training, given.calls + given.steps)
    calibration, training = rows[: given.calls], rows[given.calls :]
    tests = windows(tokenizer, given.test, 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chosen = sf.export.scheme(model, "W4A16")
    tx = sf.chain(sf.prune(chosen.where, 0.5, pattern=sf.patterns.n_of_m(2, 4)), chosen.tx)
    first = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=calibration))

    def report(title, model, small):
        folder = scratch / title
        sf.export.huggingface(model, small, folder)
        back, loaded = sf.load(folder), sf.load_model(folder)
        with torch.no_grad():
            losses = torch.stack([loaded(ids, labels=ids).loss for ids in tests])
        pairs = [(back[name], first[name]) for name in chosen.where]
        revived = sum(int(new.dense()[~old.mask].count_nonzero()) for new, old in pairs)
        moved = sum(int((new.grid["scale"] != old.grid["scale"]).sum()) for new, old in pairs)
        recoded = sum(int((new.values != old.values).sum()) for new, old in pairs)
        print(
            f"{title}: perplexity {losses.mean().exp():.2f}, {revived:,} pruned weights came back, "
            f"{moved:,} scales and {recoded:,} codes changed",
            flush=True,
        )
        return folder

    start = report("solved", model, first)
    keep = sf.keep_compression(sf.load(start))

    model = sf.load_model(start)
    callback = Compression(sf.chain(sf.lora(chosen.where, 8), keep))
    callback.add_to(trainer := trainer_for(model, training, scratch / "run", 1e-2))
    trainer.train()
    report("sf.lora", model, callback.finalize())

    model = peft.get_peft_model(
        sf.load_model(start), peft.LoraConfig(r=8, target_modules="all-linear")
    )
    trainer_for(model, training, scratch / "run", 2e-3).train()
    model = model.merge_and_unload()
    report(
        "PEFT, rounded anew",
        model,
        sf.finalize(chosen.tx, *sf.oneshot(chosen.tx, sf.params(model))),
    )
    report("PEFT, kept with no data", model, sf.finalize(keep, *sf.oneshot(keep, sf.params(model))))
    solved = sf.oneshot(keep, sf.params(model), model=model, batches=calibration)
    report("PEFT, kept and solved", model, sf.finalize(keep, *solved))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("training")
    parser.add_argument("test")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--calls", type=int, default=16)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
