"""Compress a Hugging Face language model to 4 bits, calibrated on a long text: language_model.py FILE"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsefn as sf

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(name)
text = tokenizer(Path(sys.argv[1]).read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
test, *batches = text[:, : 2048 + 32 * 512].tensor_split(list(range(2048, 2048 + 32 * 512, 512)), 1)

tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=64))
small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
for path, tree in (("dense.safetensors", sf.params(model)), ("small.safetensors", small)):
    sf.save(path, tree)
    sf.load_into(model, sf.load(path))
    print(
        f"{Path(path).stat().st_size / 1e6:.0f} MB, perplexity {model(test, labels=test).loss.exp():.2f}"
    )
    print(
        tokenizer.decode(
            model.generate(**tokenizer("The moon is", return_tensors="pt"), max_new_tokens=30)[0]
        )
    )
