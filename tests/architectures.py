"""Tiny, random configurations of real architectures, each with a batch of keyword arguments."""

import torch
import transformers as hf
from torch import nn

import sparsefn as sf

VOCABULARY = 48
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "use_cache": False}


def tokens(rows=4, length=6):
    return torch.randint(3, VOCABULARY, (rows, length))


def text(rows=4):
    return {"input_ids": tokens(rows)}


def images(rows=4):
    return {"pixel_values": torch.randn(rows, 3, 16, 16)}


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes, use_cache=False)), text


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=3)), text


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES, vocab_size=VOCABULARY)), text


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, **sizes, use_cache=False, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), lambda rows=4: {
        **text(rows),
        "decoder_input_ids": tokens(rows),
    }


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)), images


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetForImageClassification(config), images


def transformer():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    return model, lambda rows=4: {"src": torch.randn(rows, 6, 16), "tgt": torch.randn(rows, 5, 16)}


MODELS = {fn.__name__: fn for fn in (gpt2, llama, mixtral, bert, t5, vit, resnet, transformer)}


def tiny(name):
    """A model in eval mode, a function that makes batches, and `forward(params, batch) -> tensor`."""
    torch.manual_seed(0)
    model, make_batch = MODELS[name]()

    def forward(params, batch):
        buffers = {name: leaf for name, leaf in model.named_buffers() if name not in params}
        out = sf.call(model, params, buffers, **batch)[0]
        return getattr(out, "logits", out)

    return model.eval(), make_batch, forward
