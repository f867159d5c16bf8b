"""What a tokenizer of transformers says of a model's texts: how they begin, and how chats look."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.models.huggingface import config_value


def stored_tokenizer(model: nn.Module) -> Any:
    """The tokenizer that lies with the files that the model was loaded from, or None.

    Nothing is downloaded.
    """
    if not (source := config_value(model, "name_or_path")):
        return None
    loader = import_optional("transformers", "transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(source, local_files_only=True, trust_remote_code=False)
        return tokenizer if can_encode(tokenizer) else None
    except Exception:  # each kind of tokenizer fails in its own way where files are missing
        return None


def can_encode(tokenizer: Any) -> bool:
    """False for a tokenizer that loaded with no files, and is empty."""
    return not set(tokens_of(tokenizer, sample_text(tokenizer))) <= set(tokenizer.all_special_ids)


def tokens_of(tokenizer: Any, text: str) -> list[int]:
    """The tokens of `text` alone, with no BOS."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def known_tokens(tokenizer: Any, text: str, vocabulary: int) -> list[int]:
    """Those tokens of a text of ours that the model has. A special-purpose one may have none."""
    try:
        return [token for token in tokens_of(tokenizer, text) if token < vocabulary]
    except Exception:  # what tokenizers raises for an unknown word where it has no token for those
        return []


def special_tokens(tokenizer: Any) -> set[int]:
    added = {at for at, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added.union(tokenizer.all_special_ids)


def sample_text(tokenizer: Any) -> str:
    """A few tokens from the middle of the vocabulary."""
    middle = len(tokenizer) // 2
    return str(tokenizer.decode(list(range(middle, min(middle + 4, len(tokenizer))))))


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text: BOS, or nothing."""
    text = sample_text(tokenizer)
    marked, bare = tokenizer(text).input_ids, tokenizer(text, add_special_tokens=False).input_ids
    return list(marked[: marked.index(bare[0])]) if bare and bare[0] in marked else []


def chat_text(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """A chat through the template. A model that has none gets the messages as paragraphs."""
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in messages)
    failure: Exception | None = None
    for form in _forms(messages):
        try:
            text = str(tokenizer.apply_chat_template(form, tokenize=False))
        except Exception as error:  # a template raises what it likes
            failure = failure or error
            continue
        if any(message["content"].strip()[-20:] in text for message in messages):
            return text
    raise ValueError(
        f"the model's chat template cannot write the chat that begins {messages[0]['content'][:40]!r} "
        f"({failure or 'it leaves every message out'}). Mend that chat, or pass plain text."
    )


def _forms(messages: list[dict[str, Any]]) -> Iterable[list[dict[str, Any]]]:
    """The chat as it is, and then as the templates that refuse that want it."""
    forms = [messages]
    if len(messages) > 1 and messages[0]["role"] == "system":  # Gemma's has no such role
        content = f"{messages[0]['content']}\n\n{messages[1]['content']}"
        forms.append([{**messages[1], "content": content}, *messages[2:]])
    yield from forms
    for form in forms:  # those of multimodal models take a list of parts
        yield [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in form]
