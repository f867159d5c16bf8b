"""Networks for text and speech. Each function gives a model and its batches."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.zoo.vision import CLASSES, ENCODER

VOCABULARY = 48


def tokens(rows, length=10):
    return torch.randint(3, VOCABULARY, (rows, length))


def padded_text(rows):
    mask = torch.arange(10) < 10 - torch.arange(rows)[:, None] % 2 * 3
    return {"input_ids": tokens(rows) * mask, "attention_mask": mask.long()}


def bert():
    config = hf.BertConfig(**ENCODER, vocab_size=VOCABULARY, num_labels=CLASSES)
    return hf.BertForSequenceClassification(config), padded_text


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 1}
    config = hf.T5Config(
        vocab_size=VOCABULARY, **sizes, num_heads=4, feed_forward_proj="gated-gelu"
    )
    model = hf.T5ForConditionalGeneration(config)
    return model, lambda rows: {**padded_text(rows), "decoder_input_ids": tokens(rows, 6)}


def whisper():
    sizes = {"layers": 1, "ffn_dim": 64, "attention_heads": 4}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    marks = {f"{mark}_token_id": 1 for mark in ("pad", "bos", "eos", "decoder_start")}
    inputs = {"vocab_size": VOCABULARY, "num_mel_bins": 16, "max_source_positions": 12}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(d_model=32, **inputs, **sizes, **marks)
    )
    return model, lambda rows: {
        "input_features": torch.randn(rows, 16, 24),
        "decoder_input_ids": tokens(rows, 6),
    }


class DecodingStep(nn.Module):
    """One token of a decoder, whose cache comes in and goes out as tensors."""

    def __init__(self, model):
        super().__init__()
        self.decoder, self.lm_head = model.model.decoder, model.proj_out

    def forward(self, token, encoded, keys, values):
        cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
        cache.self_attention_cache.update(keys, values, 0)
        out = self.decoder(token, encoder_hidden_states=encoded, cache=cache)
        (layer,) = cache.self_attention_cache.layers
        return self.lm_head(out.last_hidden_state), layer.keys, layer.values


def whisper_step():
    def batch(rows):
        return tokens(rows, 1), torch.randn(rows, 12, 32), *torch.randn(2, rows, 4, 5, 8)

    return DecodingStep(whisper()[0]), batch


def wav2vec2():
    """Its positional convolution is grouped, and under weight norm."""
    features = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **ENCODER, **features, **positions, mask_time_prob=0.0, layerdrop=0.0
    )
    return hf.Wav2Vec2ForCTC(config), lambda rows: {"input_values": torch.randn(rows, 200)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24)
        self.rnn = nn.LSTM(24, 32, 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, CLASSES))

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0])


def lstm():
    return Tagger(), lambda rows: (tokens(rows),)


class KeywordSpotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gated, self.mix = nn.Conv1d(16, 48, 3), nn.Conv1d(24, 24, 3)
        self.rnn, self.head = nn.GRU(24, 32, 2), nn.Linear(32, CLASSES)

    def forward(self, frames):
        x = self.mix(F.glu(self.gated(frames), 1)).relu()
        return self.head(self.rnn(x.permute(2, 0, 1))[1][-1])


def gru():
    return KeywordSpotter(), lambda rows: (torch.randn(rows, 16, 14),)
