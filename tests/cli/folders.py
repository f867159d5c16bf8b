"""Folders of tiny models, with a tokenizer whose token i is the word wi."""

import tokenizers
import torch
import transformers as hf

from tests.families import VOCABULARY, tiny

BOS, END, USER, ASSISTANT = 1, 2, 3, 4
TEMPLATE = (
    "w1 {% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} w2 "
    "{% endfor %}"
)


def words(tokens):
    return " ".join(f"w{int(token)}" for token in tokens)


def tokenizer(template=TEMPLATE, bos=True):
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            "w1 $A", None, [("w1", BOS)]
        )
    marks = [tokenizers.AddedToken(f"w{at}", single_word=True, special=True) for at in range(13)]
    inner.add_special_tokens(marks)
    names = {"bos_token": marks[BOS], "eos_token": marks[END]}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **names)


def saved(family, folder="model", **changes):
    model = tiny(family, **changes)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=ids).logits.float()
