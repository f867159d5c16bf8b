"""Folders of tiny models, with a tokenizer whose token i is the word wi."""

import tokenizers
import torch
import transformers as hf

from sparsefn.cli import machine
from sparsefn.cli.main import main
from sparsefn.oneshot import solve_layers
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


def interrupted(line, layers, monkeypatch):
    """Runs a command with little memory, until so many layers are solved. Lists those solved later."""
    solve, solved = solve_layers._solved, []

    def counted(*args):
        solved.append(args[3].name)
        return solve(*args)

    def stopping(*args):
        if len(solved) == layers:
            raise KeyboardInterrupt
        return counted(*args)

    with monkeypatch.context() as short:
        short.setattr(solve_layers, "_solved", stopping)
        short.setattr(machine, "free_bytes", lambda device: 10**6)
        assert main(line.split()) == 130
    solved.clear()
    monkeypatch.setattr(solve_layers, "_solved", counted)
    return solved


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=ids).logits.float()
