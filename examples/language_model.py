"""A Hugging Face language model at 4 bits, calibrated on a long text: language_model.py FILE

`sparsefn compress` does the same in one line. Start from this where you need a chain of your own.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsefn as sf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").requires_grad_(False)
tokenizer, text = AutoTokenizer.from_pretrained(NAME), Path(sys.argv[1]).read_text("utf-8")
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
*batches, test = tokens[:, : 33 * 512].split(512, 1)

tx = sf.export.scheme(model, "W4A16").tx
small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=batches))
print(sf.export.huggingface(model, small, "small", tokenizer=tokenizer).summary)

prompt = tokenizer("The moon is", return_tensors="pt")
for one in (model, AutoModelForCausalLM.from_pretrained("small").requires_grad_(False)):
    print(f"perplexity {one(test, labels=test).loss.exp():.2f}")
    print(tokenizer.decode(one.generate(**prompt, max_new_tokens=30, do_sample=False)[0]))
