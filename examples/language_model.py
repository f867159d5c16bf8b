"""A Hugging Face language model at 4 bits, calibrated on a long text: language_model.py FILE"""

import sys
from pathlib import Path

from transformers import pipeline

import sparsefn as sf

writer = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
model, text = writer.model.requires_grad_(False), Path(sys.argv[1]).read_text("utf-8")
tokens = writer.tokenizer(text, return_tensors="pt", verbose=False).input_ids
*batches, test = tokens[:, : 33 * 512].split(512, 1)
tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=64))
small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
for path, tree in {Path("dense.sf"): sf.params(model), Path("small.sf"): small}.items():
    sf.save(path, tree)
    sf.load_into(model, sf.load(path))
    print(f"{path.stat().st_size:,} bytes, perplexity {model(test, labels=test).loss.exp():.2f}")
    print(writer("The moon is", max_new_tokens=30, do_sample=False)[0]["generated_text"])
