"""Families of language models, as tiny random models of transformers."""

import torch
import transformers

import sparsefn as sf

VOCABULARY = 96
IDS = torch.arange(13, 61).view(2, 24)
"""Tokens that mean nothing special to any of the models."""

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_BODY = {**_TOKENS, "hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 128}
_HEADS = {**_BODY, "num_attention_heads": 4}
_DENSE = {**_HEADS, "intermediate_size": 256, "num_key_value_heads": 2}
_SIZED = {**_DENSE, "head_dim": 32}
_CHOICE = {"num_experts_per_tok": 2}
_MIXTURE = {**_CHOICE, "num_experts": 4, "moe_intermediate_size": 128}
_LOCAL = {**_CHOICE, "num_local_experts": 4}
_ROUTED = {
    **_CHOICE,
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_NET = {
    **_SIZED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SLIDING = {**_SIZED, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_QWEN_MARKS = {
    "image_token_id": 10,
    "video_token_id": 11,
    "vision_start_token_id": 8,
    "vision_end_token_id": 9,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

_TEXT = {
    "llama": ("LlamaForCausalLM", _DENSE),
    "qwen2": ("Qwen2ForCausalLM", {**_DENSE, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _SIZED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_SIZED, **_MIXTURE}),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        {**_DELTA_NET, **_MIXTURE, "shared_expert_intermediate_size": 128},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", _DELTA_NET),
    "mistral": ("MistralForCausalLM", _DENSE),
    "mixtral": ("MixtralForCausalLM", {**_DENSE, **_LOCAL}),
    "gemma2": ("Gemma2ForCausalLM", _SLIDING),
    "gemma3": ("Gemma3ForCausalLM", _SLIDING),
    "phi3": ("Phi3ForCausalLM", _DENSE),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("GPTNeoXForCausalLM", {**_HEADS, "intermediate_size": 256}),
    "opt": ("OPTForCausalLM", {**_HEADS, "ffn_dim": 256, "word_embed_proj_dim": 128}),
    "falcon": ("FalconForCausalLM", _HEADS),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {
            **_DENSE,
            **_ROUTED,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "topk_method": "noaux_tc",
            "q_lora_rank": 128,
            "kv_lora_rank": 128,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
        },
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {**_SLIDING, **_LOCAL, "intermediate_size": 128, "max_position_embeddings": 131072},
    ),
    "granite": ("GraniteForCausalLM", _DENSE),
    "mamba": ("MambaForCausalLM", {**_TOKENS, "hidden_size": 128, "num_hidden_layers": 2}),
    "jamba": (
        "JambaForCausalLM",
        {
            **_DENSE,
            **_CHOICE,
            "num_experts": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "use_mamba_kernels": False,
        },
    ),
}
_MULTIMODAL = {
    "qwen3_5_vision": (
        "Qwen3_5ForConditionalGeneration",
        {**_QWEN_MARKS, "text_config": _DELTA_NET, "vision_config": _QWEN_TOWER},
    ),
    "gemma3_vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _SLIDING,
            "vision_config": _TOWER,
            "mm_tokens_per_image": 4,
            "boi_token_index": 8,
            "eoi_token_index": 9,
            "image_token_index": 10,
        },
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            **_QWEN_MARKS,
            "text_config": {**_DENSE, "rope_parameters": {**_ROPE, "mrope_section": [4, 6, 6]}},
            "vision_config": {**_QWEN_TOWER, "fullatt_block_indexes": [0]},
        },
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {**_DENSE, "model_type": "llama"},
            "vision_config": {**_TOWER, "model_type": "clip_vision_model"},
            "image_token_index": 10,
        },
    ),
}
_OTHERS = {
    "olmo2": ("Olmo2ForCausalLM", _DENSE),
    "olmoe": ("OlmoeForCausalLM", {**_DENSE, **_CHOICE, "num_experts": 4}),
    "glm4": ("Glm4ForCausalLM", _SIZED),
    "glm4_moe": ("Glm4MoeForCausalLM", {**_SIZED, **_ROUTED}),
    "cohere": ("CohereForCausalLM", _DENSE),
    "starcoder2": ("Starcoder2ForCausalLM", _DENSE),
    "phimoe": ("PhimoeForCausalLM", {**_DENSE, **_LOCAL}),
    "granite_moe": ("GraniteMoeForCausalLM", {**_DENSE, **_LOCAL}),
    "llama4": ("Llama4ForCausalLM", {**_SIZED, **_LOCAL, "intermediate_size_mlp": 256}),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {
            **{key: value for key, value in _SIZED.items() if key != "num_hidden_layers"},
            **_ROUTED,
            "layers_block_type": ["mamba", "attention", "moe"],
            "moe_shared_expert_intermediate_size": 128,
            "mamba_num_heads": 8,
            "mamba_head_dim": 32,
            "n_groups": 1,
            "ssm_state_size": 16,
            "chunk_size": 8,
            "use_mamba_kernels": False,
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        {**_DENSE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "smolvlm": (
        "SmolVLMForConditionalGeneration",
        {
            "text_config": {**_DENSE, "model_type": "llama"},
            "vision_config": _TOWER,
            "image_token_id": 10,
            "pad_token_id": 0,
        },
    ),
}
_ALL = _TEXT | _MULTIMODAL | _OTHERS

FAMILIES = (*_TEXT, *_MULTIMODAL)
"""The families that are deployed most."""
MULTIMODAL = tuple(_MULTIMODAL)
OTHER_FAMILIES = tuple(_OTHERS)


def tiny(family, dtype=torch.bfloat16, **changes):
    """A model in eval mode, the same at each call. `changes` go to its language model's config."""
    name, settings = _ALL[family]
    kind = getattr(transformers, name)
    settings = {key: dict(x) if isinstance(x, dict) else x for key, x in settings.items()}
    settings.get("text_config", settings).update(changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind._from_config(kind.config_class(**settings), dtype=dtype).eval()


def applied(model, small, *args, **kwargs):
    """What `model` returns when it runs as `small` says."""
    return sf.apply(lambda params: sf.call(model, params, {}, *args, **kwargs)[0], small)()
