"""The real llama.cpp, and tiny models with tokenizers for it. Its programs must be on the PATH."""

import functools
import json
import shutil
import subprocess

import gguf
import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

import sparsefn as sf
from sparsefn.models.language_model import tower_names
from tests.families import tiny

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-results"),
    reason="llama.cpp is not on the PATH: micromamba create -c conda-forge llama.cpp",
)

FAMILIES = """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3 gemma3_vision phi3 gpt2 gpt_neox
llava""".split()
VOCABULARY = 448
TEXT = (
    "The quick brown fox jumps over the lazy dog, and then the other dog's friends don't.\n"
    "def area(width, height):\n    return width * height  # 1234 square metres\n\n"
    "In 1999 there were 12345 of them, at the HTTPServer in camelCase: naïve café, 你好 🙂!"
)
CHAT = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|stop|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = (
    _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LOWER, _UPPER = _CASED % ("*", "+"), _CASED % ("+", "*")


def _splitting(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]


SPLITS = {
    "gpt-2": lambda: [pre_tokenizers.ByteLevel(False)],
    "smollm": lambda: [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)],
    "llama-bpe": lambda: _splitting(_WORDS % r"\p{N}{1,3}"),
    "smaug-bpe": lambda: _splitting(_WORDS % r"\p{N}{1,3}"),
    "qwen2": lambda: _splitting(transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX),
    "qwen35": lambda: _splitting(
        transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX
    ),
    "tekken": lambda: _splitting(rf"{_LOWER}|{_UPPER}|\p{{N}}{_REST}"),
    "gpt-4o": lambda: _splitting(rf"{_LOWER}{_ENDINGS}?|{_UPPER}{_ENDINGS}?|\p{{N}}{{1,3}}{_REST}"),
    "deepseek-coder": lambda: _splitting(
        r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"
    ),
}
"""How published byte-level tokenizers split a text, by llama.cpp's name for each."""


@functools.cache
def _learned(byte_level, size):
    """Tokens and merges that were learned with no splitting, so that any split shows in the ids."""
    learner = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    else:
        learner.normalizer = normalizers.Replace(" ", "▁")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    learner.train_from_iterator([TEXT], trainer)
    found = json.loads(learner.to_str())["model"]
    return sorted(found["vocab"], key=found["vocab"].get), [tuple(x) for x in found["merges"]]


def byte_level(split="gpt-2", bos=False):
    tokens, merges = _learned(True, 420)
    tokens = [*tokens, "Ġzebra"]  # which no merge makes
    whole_words = split in ("llama-bpe", "tekken")
    vocabulary = {token: at for at, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(SPLITS[split]())
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|begin|>", "<|done|>", "<|turn|>", "<|stop|>"])
    backend.add_tokens(["<think>", "two words"])
    if bos:
        first = [("<|begin|>", backend.token_to_id("<|begin|>"))]
        backend.post_processor = processors.TemplateProcessing("<|begin|> $A", None, first)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|done|>", chat_template=CHAT
    )


def sentencepiece(kind="llama"):
    """As transformers converts one: a merge for each way to make a token, and a token for each byte."""
    pieces = _learned(False, 170)[0]
    marks = ["<pad>", "<eos>", "<bos>", "<unk>"] if kind == "gemma" else ["<unk>", "<s>", "</s>"]
    tokens = [*marks, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [cut for cut in cuts if set(cut) <= set(pieces)]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    if kind == "gemma":
        tokenizer = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True)
        tokenizer.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    else:
        tokenizer = transformers.LlamaTokenizer(vocabulary, merges, legacy=True, add_bos_token=True)
    marks = ["<|turn|>", "<|stop|>"]
    added = [tokenizers.AddedToken(x, rstrip=kind == "phi3", normalized=False) for x in marks]
    tokenizer.add_tokens([*added, *["<|endoftext|>"] * (kind == "phi3")], special_tokens=True)
    tokenizer.chat_template = CHAT
    return tokenizer


def lively(family, dtype=torch.float32, **changes):
    """A tiny model in which every leaf tells: norms and biases are random, and attention is sharp."""
    changes = {"norm_topk_prob": True} | changes if family == "qwen3_moe" else changes
    model = tiny(family, dtype, **{"vocab_size": VOCABULARY, **changes})
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for leaf in model.parameters():
            noise = torch.randn(leaf.shape, generator=generator)
            leaf.copy_(leaf + 0.2 * noise if leaf.ndim == 1 else 0.1 * noise)
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's cap
    return model


def quantized(model, format, select=None):
    tx = sf.quantize(
        select or sf.weights(model, exclude=sorted(tower_names(model)) or None), format
    )
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))


def run(program, *arguments, text=None):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, input=text and text.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def token_ids(file, text):
    flags = ["--ids", "--stdin", "--no-escape", "--log-disable"]
    return json.loads(run("tokenize", "-m", file, *flags, text=text))


def logits(file, text=TEXT, context=256):
    """The ids of `text`, and llama.cpp's logits after each."""
    out = file.with_name("logits.gguf")
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    run("results", "-m", file, "-o", out, "-p", text, "-c", context, "-t", 1, *exact)
    found = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(out).tensors}
    return found["tokens"].long(), found["logits"].view(len(found["tokens"]), -1)


def distance(file, model, **options):
    """The error of llama.cpp's logits for a file, as a share of those of `model`, for each token."""
    ids, theirs = logits(file, **options)
    with torch.no_grad():
        ours = model(ids[None]).logits[0].float()
    return (theirs - ours).norm(dim=1) / ours.norm(dim=1)


def metadata_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def decoded_tensors(file):
    tensors = gguf.GGUFReader(file).tensors
    return {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in tensors}


def converted(model, file, architecture, settings=None, change=lambda name, weight: {name: weight}):
    """Writes a float file as llama.cpp's converter does, with none of our code.

    `settings` are the architecture's own keys. `change` gives the tensors for each of the model's.
    """
    config, writer = model.config, gguf.GGUFWriter(file, architecture)
    heads = getattr(config, "num_attention_heads", 0)
    usual = {
        "block_count": config.num_hidden_layers,
        "context_length": 256,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size if heads else 0,
        "attention.head_count": heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", heads),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", 1e-5),
    }
    for key, value in (usual | (settings or {})).items():
        (writer.add_uint32 if type(value) is int else writer.add_float32)(
            f"{architecture}.{key}", value
        )
    tokens, merges = _learned(True, 420)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, *(f"[{at}]" for at in range(len(tokens), VOCABULARY))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for own, leaf in model.named_parameters():
        for name, weight in change(own, leaf.detach().float()).items():
            writer.add_tensor(
                names.get_name(name, (".weight", ".bias")), weight.contiguous().numpy()
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def with_rotary_pairs(name, weight):
    """A `change` for heads of 32: the rows 0 and 16 of each query and key become neighbours."""
    order = torch.tensor([row for at in range(16) for row in (at, at + 16)])
    is_rotated = "q_proj" in name or "k_proj" in name
    return {name: torch.cat([head[order] for head in weight.split(32)]) if is_rotated else weight}
