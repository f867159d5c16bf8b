"""Loads exported folders with vLLM's own config parser, models, choice of kernel and weight loaders.

It needs no GPU: the platform is a stand-in, so kernels are chosen but not run. vLLM need not be
installed either. Unzip its wheel, put that folder and its pure-Python requirements on PYTHONPATH, and
from the repository's root run

    python -m benchmarks.vllm_loading [--families llama,mixtral] [--schemes W4A16,NVFP4+kv] [--gpu 100]

A scheme may end in +embeddings, +kv or +float-experts. With --formats it tries formats outside the named
schemes. The exit status is 1 if a folder whose table names vLLM does not load there whole.
"""

import argparse
import collections
import importlib
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import sparsefn as sf
from tests import families

SCHEMES = "W4A16,W8A8,FP8_DYNAMIC,FP8_BLOCK,NVFP4+kv,MXFP4"
integer, fp8 = sf.formats.integer, sf.formats.fp8
FORMATS = {
    "int4 by output": (integer(4), {}),
    "int4 by tensor": (integer(4, block="tensor"), {}),
    "int4 in blocks": (integer(4, block=(16, 32)), {}),
    "int4 in groups of 16": (integer(4, group=16), {}),
    "uint4": (integer(4, group=64, symmetric=False), {}),
    "uint8": (integer(8, symmetric=False), {}),
    "int3": (integer(3, group=64), {}),
    "int8, static inputs": (integer(8), {"activations": integer(8, symmetric=False)}),
    "int8, inputs by tensor": (integer(8), {"activations": integer(8), "dynamic": "tensor"}),
    "int8 in groups, inputs": (
        integer(8, group=64),
        {"activations": integer(8), "dynamic": "token"},
    ),
    "int4, static inputs": (integer(4, group=64), {"activations": integer(8)}),
    "fp8": (fp8(), {}),
    "fp8 in groups": (fp8(group=64), {}),
    "fp8, static inputs": (fp8(), {"activations": fp8()}),
    "nvfp4": (sf.formats.nvfp4(), {}),
    "mxfp4": (sf.formats.mxfp4(), {}),
    "mixed by layer": ({"*mlp*": integer(4, group=64), "*": integer(8)}, {}),
    "mixed within q, k, v": ({"*q_proj*": integer(4, group=64), "*": integer(8)}, {}),
}


_MOCKED = (
    "_C_stable_libtorch",
    "vllm_flash_attn",
    "vllm_flash_attn.flash_attn_interface",
    "tokenizers.mistral",
)
_ATTENTION = (
    "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend",
    "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend",
)


def pretend_to_be_a_gpu(capability):
    """Gives vLLM a CUDA platform without compiled kernels, and process groups of one."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOGGING_LEVEL="ERROR",
        HF_HUB_OFFLINE="1",
    )
    for name in _MOCKED:
        sys.modules[f"vllm.{name}"] = mock.MagicMock()
    sys.modules["xgrammar"] = torch.ops._C = mock.MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function
    platforms = importlib.import_module("vllm.platforms")
    interface = importlib.import_module("vllm.platforms.interface")

    class StandIn(importlib.import_module("vllm.platforms.cuda").CudaPlatformBase):
        device_type = "cpu"
        get_device_capability = staticmethod(
            lambda device_id=0: interface.DeviceCapability(*divmod(capability, 10))
        )
        get_device_name = staticmethod(lambda device_id=0: "stand-in")
        get_device_total_memory = staticmethod(lambda device_id=0: 2**36)
        get_attn_backend_cls = staticmethod(
            lambda _, attn_selector_config, **__: _ATTENTION[attn_selector_config.use_mla]
        )
        get_mla_prefill_backend_cls = mock.MagicMock()
        support_deep_gemm = staticmethod(lambda: False)
        is_pin_memory_available = staticmethod(lambda: False)
        num_compute_units = staticmethod(lambda device_id=0: 132)

    platforms._current_platform = StandIn()
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = mock.MagicMock()
    torch.accelerator.current_device_index = lambda: "cpu"
    state = importlib.import_module("vllm.distributed.parallel_state")
    alone = mock.MagicMock(world_size=1, rank=0, rank_in_group=0, local_rank=0, ranks=[0])
    alone.is_first_rank = alone.is_last_rank = True
    alone.device_group.size.return_value, alone.device_group.rank.return_value = 1, 0
    for name in ("_WORLD", "_TP", "_ETP", "_DCP", "_PP", "_DP", "_EP", "_PCP"):
        setattr(state, name, alone)
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda function: function()  # which would lack the stand-in


def served(folder):
    """Builds vLLM's model for the folder, loads it, and returns the kernels that it chose."""
    from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = ModelConfig(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64
    )
    config = VllmConfig(model_config=settings, load_config=LoadConfig())
    stored = load_file(folder / "model.safetensors")
    with set_default_torch_dtype(settings.dtype), set_current_vllm_config(config):
        model = initialize_model(config)
        # The loader of experts' input scales compares them with their first values.
        own = {n: x for n, x in model.named_parameters() if not n.endswith("_input_scale")}
        for leaf in own.values():
            _bytes(leaf).fill_(_UNWRITTEN)
        model.load_weights(stored.items())

    def total(tensors, suffix):
        return sum(int(_bytes(x).sum()) for name, x in tensors.items() if name.endswith(suffix))

    for name, leaf in own.items():
        is_unwritten = leaf.numel() and bool((_bytes(leaf) == _UNWRITTEN).all())
        if is_unwritten and not name.endswith(_OPTIONAL):
            raise ValueError(f"{name} was not loaded")
        if name.endswith("global_scale") and "w2_" not in name and len(leaf.unique()) > 1:
            raise ValueError(f"{name} differs between fused layers")
    if total(own, "weight_packed") != total(stored, "weight_packed"):
        raise ValueError("the packed codes are not those of the file")
    return collections.Counter(filter(None, map(_kernel, model.modules())))


_UNWRITTEN = 0x5B
_OPTIONAL = ("q_scale", "k_scale", "v_scale", "prob_scale", "zero_point", "g_idx", "sort_indices")


def _bytes(leaf):
    return leaf.data.reshape(-1).view(torch.uint8)


def _kernel(layer):
    method = getattr(layer, "quant_method", None)
    if scheme := getattr(layer, "scheme", None):
        kernels = [x for x in vars(scheme).values() if type(x).__name__.endswith("Kernel")]
        return type(kernels[0] if kernels else scheme).__name__
    if experts := getattr(method, "experts_cls", None):
        return None if "Unquantized" in type(method).__name__ else experts.__name__
    return type(method).__name__ if "WNA16Int" in type(method).__name__ else None


def chain_for(model, name):
    if name in FORMATS:
        format, options = FORMATS[name]
        return sf.quantize(sf.weights(model), format, **options)
    scheme, *options = name.split("+")
    ignore = ["*.experts"] if "float-experts" in options else []
    return sf.export.scheme(model, scheme, ignore=ignore, embeddings="embeddings" in options).tx


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--families", default=",".join(families.FAMILIES))
    parser.add_argument("--schemes", default=SCHEMES)
    parser.add_argument("--formats", action="store_true")
    parser.add_argument(
        "--gpu", type=int, default=100, help="compute capability, such as 90 or 100"
    )
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    pretend_to_be_a_gpu(given.gpu)
    failed = False
    for family in given.families.split(","):
        model = families.tiny(family)
        for name in FORMATS if given.formats else given.schemes.split(","):
            tx, data = chain_for(model, name), {"model": model, "batches": [families.IDS]}
            solved = sf.oneshot(tx, sf.params(model), solver=sf.solvers.nearest(), **data)
            cache = "fp8" if "+kv" in name else None
            with tempfile.TemporaryDirectory() as folder:
                try:
                    small = sf.finalize(tx, *solved)
                    table = sf.export.huggingface(
                        model, small, folder, kv_cache=cache, check="tensors"
                    )
                except ValueError as error:
                    print(f"{family}, {name}: refused: {str(error)[-120:]}")
                    continue
                claim = table.summary["loads_in"]
                try:
                    found = ", ".join(served(Path(folder)))
                except Exception as error:
                    found = f"FAILS with {type(error).__name__}: {str(error)[:200]!r}"
                    failed |= claim == "transformers and vLLM"
                    if given.verbose:
                        traceback.print_exc(-5)
            print(f"{family}, {name}: {claim}: {found}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
