"""The name by which llama.cpp knows how a byte-level tokenizer splits a text.

A file cannot hold the patterns themselves. One pattern has many spellings, so they are told apart by
how they split an awkward text.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sparsefn.base.optional_imports import import_optional


class _Splitter(NamedTuple):
    """Patterns that split in turn. With `whole_words`, a piece that is a token is not merged up to."""

    patterns: Sequence[str]
    whole_words: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(numbers: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_ENDINGS, f"{_LEAD}[{letters}]+", numbers, signs, _SPACES])


def _by_case(numbers: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_SPLITTERS = {
    "gpt-2": _Splitter([_GPT2]),
    "smollm": _Splitter([_DIGIT, _GPT2]),
    "llama-bpe": _Splitter([_by_words(_DIGITS)], whole_words=True),
    "smaug-bpe": _Splitter([_by_words(_DIGITS)]),
    "qwen2": _Splitter([_by_words(_DIGIT)]),
    "qwen35": _Splitter([_by_words(_DIGIT, r"\p{L}\p{M}")]),
    "tekken": _Splitter([_by_case(_DIGIT)], whole_words=True),
    "gpt-4o": _Splitter([_by_case(_DIGITS, f"{_ENDINGS}?")]),
    "deepseek-coder": _Splitter(
        [
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        ]
    ),
}
_AWKWARD = (
    "Hello  World's camelCase HTTPServer I'LL we've\t(x+=1);\n\n  a/b.\n/c 1234567 3.14   42 x2\r\n"
    'é ß नमस्ते 你好 かな 한글 🙂🙂 ... $5 <a href="#">--ok?!</a> \n '
)


def pre_tokenizer_name(split: Callable[[str], list[str]], whole_words: bool | None) -> str:
    """The name of the pre-tokenizer that gives the same pieces as `split`."""
    wanted = split(_AWKWARD)
    alike = [name for name, one in _SPLITTERS.items() if _split(_AWKWARD, one.patterns) == wanted]
    if not alike:
        raise ValueError(
            f"this tokenizer splits text as none of llama.cpp's {', '.join(_SPLITTERS)} does. If "
            "llama.cpp has a name for it, pass metadata={'tokenizer.ggml.pre': name}. Or pass "
            "template=, a GGUF of this model from llama.cpp's converter, and no tokenizer."
        )
    return min(alike, key=lambda name: _SPLITTERS[name].whole_words != bool(whole_words))


def _split(text: str, patterns: Sequence[str]) -> list[str]:
    tokenizers = import_optional("tokenizers", "transformers")
    kinds = tokenizers.pre_tokenizers
    steps = [kinds.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = kinds.ByteLevel(add_prefix_space=False, use_regex=False)
    return [piece for piece, _ in kinds.Sequence([*steps, to_bytes]).pre_tokenize_str(text)]
