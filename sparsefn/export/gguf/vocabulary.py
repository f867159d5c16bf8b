"""A tokenizer of transformers as llama.cpp reads it: the metadata under `tokenizer.`."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from sparsefn.base.optional_imports import import_optional
from sparsefn.export.gguf.pre_tokenizers import pre_tokenizer_name

PRE = "tokenizer.ggml.pre"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_FIX = "Pass template=, a GGUF of this model from llama.cpp's converter, and no tokenizer"
_PHI3 = re.compile("phi-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def vocabulary(given: Any, model: Any, pre: str | None = None) -> dict[str, Any]:
    """The metadata for a tokenizer or a processor. `pre` names its pre-tokenizer, if that is known."""
    tokenizer = getattr(given, "tokenizer", given)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"tokenizer= must be a tokenizer of transformers with a tokenizer.json, not a "
            f"{type(given).__name__}. Load it with AutoTokenizer. Or: {_FIX}."
        )
    backend = tokenizer.backend_tokenizer
    described = json.loads(backend.to_str())
    if (kind := described["model"]["type"]) != "BPE":
        raise ValueError(f"sparsefn writes BPE tokenizers, and this one is {kind}. {_FIX}.")
    bpe, added = described["model"], described["added_tokens"]
    size = model.config.get_text_config().vocab_size
    if (last := max(bpe["vocab"].values())) >= size:
        raise ValueError(
            f"the tokenizer has the token {last}, and the model has only {size}. Pass the model's own."
        )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in bpe["merges"]]
    # An embedding is often longer than its vocabulary, to a round size.
    tokens, types = [f"[PAD{at}]" for at in range(size)], [_UNUSED] * size
    for text, at in bpe["vocab"].items():
        tokens[at], types[at] = text, _NORMAL
    added = [token for token in added if token["id"] < size]

    if _SPACE in (sample := "".join(pieces(backend, "a b"))):
        found = _sentencepiece(tokens, types, merges, added, tokenizer.unk_token_id)
        found |= {"pre": "default", "add_space_prefix": sample.startswith(_SPACE)}
        if sample.removeprefix(_SPACE) != f"a{_SPACE}b" or "A" not in "".join(pieces(backend, "A")):
            raise ValueError(f"llama.cpp cannot normalize text as this tokenizer does. {_FIX}.")
    else:
        for token in added:
            tokens[token["id"]], types[token["id"]] = token["content"], _type_of(token)
        pre = pre or pre_tokenizer_name(
            lambda text: pieces(backend, text), bpe.get("ignore_merges")
        )
        found = {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in merges]}
    found |= {"tokens": tokens, "token_type": types, **_special_ids(tokenizer, given, model, size)}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()} | _templates(given)


def pieces(backend: Any, text: str) -> list[str]:
    """The parts of `text` within which the tokenizer merges."""
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is None:
        return [text]
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def fitting_name(name: str, given: Any) -> str:
    """A `general.name` from which llama.cpp infers the right thing.

    It strips the spaces after special tokens just if the name says Phi-3, and then needs Phi-3's tokens.
    """
    added = getattr(given, "tokenizer", given).added_tokens_decoder.values()
    strips = any(token.rstrip for token in added) and {x.content for x in added} >= _PHI3_TOKENS
    if not strips:
        return _PHI3.sub("Phi 3", name)
    return name if _PHI3.search(name) else f"{name} (Phi-3)"


def _type_of(token: dict[str, Any]) -> int:
    return _CONTROL if token["special"] else _USER_DEFINED


def _sentencepiece(
    tokens: list[str],
    types: list[int],
    merges: Sequence[Sequence[str]],
    added: Iterable[dict[str, Any]],
    unknown: int | None,
) -> dict[str, Any]:
    """Sets the `types` in place. llama.cpp joins the pair whose result has the best score."""
    ranks: dict[str, int] = {}
    for first, second in merges:
        ranks.setdefault(first + second, len(ranks))
    for token in added:
        text, at = token["content"], token["id"]
        if _SPACE in text and not token["special"]:
            if token["normalized"]:
                text = text.replace(_SPACE, " ")
            elif text in ranks:  # runs of spaces, which only the merges make of a text
                continue
        tokens[at], types[at] = text, _type_of(token)
    for at, text in enumerate(tokens):
        types[at] = (
            _BYTE if _BYTE_TOKEN.fullmatch(text) else _UNKNOWN if at == unknown else types[at]
        )
    return {"model": "llama", "scores": [float(-ranks.get(text, len(ranks))) for text in tokens]}


def _special_ids(tokenizer: Any, given: Any, model: Any, size: int) -> dict[str, Any]:
    bare, marked = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    start = next(at for at in range(len(marked) + 1) if marked[at : at + len(bare)] == bare)
    before, after = marked[:start], marked[start + len(bare) :]
    if before[1:] or after[1:]:
        raise ValueError(f"llama.cpp puts at most one token before a text, and one after. {_FIX}.")

    def valid(*ids: Any) -> list[int]:
        flat = (at for some in ids for at in (some if isinstance(some, list | tuple) else [some]))
        return list(dict.fromkeys(at for at in flat if at is not None and 0 <= at < size))

    config = model.config.get_text_config()
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = valid(after, tokenizer.eos_token_id, _end_of_turn(tokenizer, given), stops)
    ids = {
        # Left out, the first two would be llama.cpp's defaults, which are ordinary tokens here.
        "bos": valid(before, tokenizer.bos_token_id, getattr(config, "bos_token_id", None), ends),
        "eos": ends,
        "eot": ends[1:],
        "eom": ends[2:],
        "unknown": valid(tokenizer.unk_token_id),
        "padding": valid(tokenizer.pad_token_id),
    }
    found = {f"{key}_token_id": some[0] for key, some in ids.items() if some}
    return found | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _end_of_turn(tokenizer: Any, given: Any) -> int | None:
    """The special token with which the chat template closes an answer, if it has one."""
    template = _templates(given).get("tokenizer.chat_template")
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    errors = import_optional("jinja2", "transformers").TemplateError
    with contextlib.suppress(errors, TypeError):  # it may want other roles or other content
        if template:
            text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
            rest = text.rpartition("Answer")[2].lstrip()
            added = tokenizer.added_tokens_decoder.items()
            return next((at for at, x in added if x.special and rest.startswith(x.content)), None)
    return None


def _templates(given: Any) -> dict[str, Any]:
    own = getattr(given, "tokenizer", given).chat_template
    templates = getattr(given, "chat_template", None) or own or {}
    templates = {"default": templates} if isinstance(templates, str) else templates
    others = {re.sub(r"\W", "_", name): x for name, x in templates.items() if name != "default"}
    found: dict[str, Any] = {f"tokenizer.chat_template.{name}": x for name, x in others.items()}
    found |= {"tokenizer.chat_templates": list(others)} if others else {}
    if "default" in templates:
        found["tokenizer.chat_template"] = templates["default"]
    return found
