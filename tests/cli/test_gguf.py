import collections
from pathlib import Path

import gguf
import pytest
import torch
import torch.nn.functional as F
import transformers

import sparsefn as sf
from sparsefn.cli import gguf_output
from sparsefn.cli.main import main
from sparsefn.tuning.gguf_types import SCHEMES
from tests import llama_cpp
from tests.cli.folders import interrupted
from tests.llama_cpp import needs_llama_cpp

pytestmark = pytest.mark.slow
SHORT = "--length 24 --samples 2"
GIVEN = f"compress model {SHORT} --data prose.txt"
WIDE = {"hidden_size": 256, "num_hidden_layers": 1}


def saved(family, dtype=torch.float32, **changes):
    model = llama_cpp.lively(family, dtype, **changes)
    model.save_pretrained("model")
    llama_cpp.byte_level().save_pretrained("model")
    Path("prose.txt").write_text(llama_cpp.TEXT * 3, "utf-8")
    return model


def types(file):
    tensors = gguf.GGUFReader(file).tensors
    return {x.name.removesuffix(".weight"): x.tensor_type.name for x in tensors if len(x.shape) > 1}


def size(file):
    return Path(file).stat().st_size


def refusal(line, capsys):
    capsys.readouterr()
    assert main(line.split()) == 1
    log = capsys.readouterr().err
    assert "Compressing" not in log
    return log


@pytest.mark.parametrize("scheme", ["Q4_0", "iq4_xs"])
def test_a_plain_name_is_the_type_of_the_layers_whose_rows_suit_it(scheme, command):
    saved("llama", **WIDE, intermediate_size=96)
    table = command(f"{GIVEN} --out small.gguf --scheme {scheme}")
    found, narrow = types("small.gguf"), "Q4_0" if scheme == "Q4_0" else "IQ4_NL"
    assert (found.pop("output"), found.pop("blk.0.ffn_down")) == ("Q6_K", narrow)
    assert set(found.values()) == {scheme.upper()}
    assert table["rows"]["after"]["bytes"] == size("small.gguf")
    assert table["summary"]["types"] == collections.Counter(types("small.gguf").values())
    assert "Weighing layers" not in command.log


@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "mixtral"])
def test_a_size_is_filled_and_never_passed_and_beats_the_plain_file(family, command):
    saved(family, **WIDE)
    plain = command(f"{GIVEN} --out plain.gguf --scheme Q4_0 --solver gptq")["rows"]["after"]
    limit = plain["bytes"] - 1
    chosen = command(f"{GIVEN} --out small.gguf --size {limit} --solver gptq")["rows"]["after"]
    assert 0.97 * limit < size("small.gguf") <= limit
    assert chosen["kl"] < plain["kl"]


def test_the_matrix_that_matters_gets_the_bits(command):
    model = saved("llama", **WIDE)
    model.model.layers[0].mlp.down_proj.weight.data /= 1000
    model.save_pretrained("model")
    command(f"{GIVEN} --out small.gguf --solver nearest")
    found = types("small.gguf")
    assert {found[f"blk.0.ffn_{name}"] for name in ("gate", "up", "down")} == {"Q2_K"}
    assert sf.formats.gguf(found["blk.0.attn_v"]).bits_per_weight > 5


def test_the_least_size_is_told_and_can_be_had(command, capsys):
    saved("gpt2", n_layer=1)
    log = refusal(f"{GIVEN} --out small.gguf --size 1kB", capsys)
    least = int(log.split(" takes ")[1].split()[0].replace(",", ""))
    assert "no multiple of 256" in log
    refusal(f"{GIVEN} --out small.gguf --size {least - 1}", capsys)
    command(f"{GIVEN} --out small.gguf --size {least} --solver nearest")
    assert size("small.gguf") == least


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out small.gguf --bits 4", "--bits does not go with a GGUF"),
        ("--out small.gguf --group 0", "--group does not go with a GGUF"),
        ("--out small.gguf --sparsity 2:4", "--sparsity does not go with a GGUF"),
        ("--out small.gguf --kv-cache fp8", "--cache-type-k"),
        ("--out small.gguf --scheme W4A16", "Q4_K_M"),
        ("--out small.gguf --scheme Q4_0 --size 1GB", "either --scheme or --size"),
        ("--out small.gguf --size big", "like 90MB"),
        ("--out small.gguf --solver wanda", "nothing to do"),
        ("--out small.gguf --ignore down_prj", "matches nothing"),
        ("--out small.gguf --template none.gguf", "none.gguf"),
        ("--out mine.gguf", "--overwrite"),
        ("--out small --size 1GB", "--size goes with a GGUF file"),
        ("--out small --scheme q4_k_m", "--scheme q4_k_m goes with a GGUF file"),
        ("--out small --template mine.gguf", "--template goes with a GGUF file"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(flags, cause, command, capsys):
    saved("llama", num_hidden_layers=1)
    Path("mine.gguf").write_text("mine")
    assert cause in refusal(f"{GIVEN} {flags}", capsys)
    assert not list(Path().glob("small*"))


@pytest.mark.parametrize("how", ["--no-stream", "--stream"])
def test_another_architecture_needs_a_template(how, command, capsys):
    model = saved("olmo2", num_hidden_layers=1)
    assert "--template" in refusal(f"{GIVEN} --out small.gguf {how}", capsys)
    llama_cpp.converted(model, Path("float.gguf"), "olmo2")
    table = command(f"{GIVEN} --out small.gguf --template float.gguf --scheme Q8_0 {how}")
    assert 0 < table["rows"]["after"]["kl"] < 0.01
    assert set(types("small.gguf").values()) == {"Q8_0"}
    (row,) = command(f"evaluate model float.gguf {SHORT} --data prose.txt {how}")["rows"].values()
    assert row["kl"] < 1e-6


def test_routers_and_ignored_layers_stay_in_float_and_a_recipe_is_followed(command, capsys):
    saved("mixtral", num_hidden_layers=1)
    table = command(f"{GIVEN} --out small.gguf --scheme Q5_0 --ignore o_proj --solver nearest")
    assert table["summary"]["float"].keys() == {"it is a router", "it is ignored"}
    assert types("small.gguf")["blk.0.attn_output"] == "F16"
    text = "sparsefn: 1\nchain:\n- quantize: {where: '*q_proj.weight', format: %s}\n"
    Path("recipe.yaml").write_text(text % "{gguf: {name: Q5_1}}")
    assert command(f"{GIVEN} --out small.gguf --recipe recipe.yaml")["summary"]["types"] == {
        "Q5_1": 1
    }
    Path("recipe.yaml").write_text(text % "nvfp4")
    assert "no type of GGUF" in refusal(f"{GIVEN} --out small.gguf --recipe recipe.yaml", capsys)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_streamed_run_resumes_and_writes_the_same_bytes(dtype, command, monkeypatch):
    saved("qwen2", dtype)
    solved = interrupted(f"compress model {SHORT} --out small.gguf", 10, monkeypatch)
    assert [file.name for file in Path().glob("small*")] == ["small.gguf.sparsefn-progress"]
    assert command(f"compress model {SHORT} --out small.gguf")["summary"]["streamed"]
    assert (len(solved), "Weighing layers" in command.log) == (7, False)
    assert [file.name for file in Path().glob("small*")] == ["small.gguf"]
    assert not command(f"compress model {SHORT} --out whole.gguf")["summary"]["streamed"]
    assert Path("small.gguf").read_bytes() == Path("whole.gguf").read_bytes()


@pytest.mark.parametrize("solver", ["rotate", "awq"])
def test_a_reparametrized_model_is_written_whole(solver, command):
    saved("llama", num_hidden_layers=1)
    table = command(f"{GIVEN} --out small.gguf --scheme Q8_0 --solver {solver}")
    assert table["rows"]["after"]["kl"] < 0.01


def test_the_printed_quality_is_the_files(command, monkeypatch):
    saved("llama", num_hidden_layers=1)

    def written(model, leaves, *args, write=gguf_output.write_gguf, **options):
        spoilt = {**leaves, "model.norm.weight": torch.zeros(128)}
        return write(model, spoilt, *args, **options)

    monkeypatch.setattr(gguf_output, "write_gguf", written)
    after = command(f"{GIVEN} --out small.gguf --scheme Q8_0")["rows"]["after"]
    assert after["perplexity"] == pytest.approx(llama_cpp.VOCABULARY, 1e-4)


def test_evaluate_refuses_a_file_of_another_model(command, capsys):
    model = saved("llama", num_hidden_layers=3)
    sf.export.gguf(model, sf.params(model), "one.gguf", tokenizer=llama_cpp.byte_level())
    saved("llama", num_hidden_layers=2)
    assert "is not made from model: it " in refusal("evaluate model one.gguf", capsys)
    assert "none.gguf" in refusal("evaluate model none.gguf", capsys)


@needs_llama_cpp
@pytest.mark.parametrize("how", ["--no-stream", "--stream"])
def test_a_file_of_llama_cpps_is_inspected_and_evaluated(how, command):
    model = saved("gpt2", n_embd=256, n_layer=1)
    sf.export.gguf(model, sf.params(model), "float.gguf", tokenizer=llama_cpp.byte_level())
    llama_cpp.run("quantize", "float.gguf", "theirs.gguf", "IQ3_S")
    rows = command("inspect theirs.gguf")["rows"]
    assert rows["transformer.h.0.mlp.c_fc.weight"]["format"] == "IQ3_S"
    Path("prose.txt").write_text(llama_cpp.TEXT, "utf-8")
    (row,) = command(f"evaluate model theirs.gguf --data prose.txt {how}")["rows"].values()
    ids, logits = llama_cpp.logits(Path("theirs.gguf"))
    assert row["perplexity"] == pytest.approx(
        float(F.cross_entropy(logits[:-1], ids[1:]).exp()), 0.02
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_size": 256, "num_hidden_layers": 8, "intermediate_size": 64}),
        ("qwen2", {"hidden_size": 128, "num_hidden_layers": 3}),
        ("gpt2", {"n_embd": 256, "n_layer": 3}),
        ("phi3", {"hidden_size": 256, "num_hidden_layers": 3}),
        ("qwen3_moe", {"hidden_size": 256, "num_hidden_layers": 3, "moe_intermediate_size": 256}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_named_file_may_be_larger_than_llama_cpps(family, changes, command):
    model, tokenizer = saved(family, **changes), llama_cpp.byte_level()
    sf.export.gguf(model, sf.params(model), "float.gguf", tokenizer=tokenizer, floats="F16")
    plan = gguf_output.plan_file(model, tokenizer)
    names = [name for name, matrix in plan.matrices.items() if not matrix.is_router]
    for scheme in SCHEMES:
        llama_cpp.run("quantize", "float.gguf", "theirs.gguf", scheme, 1)
        offers, spare = gguf_output.choices_for(plan, names, "F16", scheme, None)
        most = plan.size({name: kinds[0] for name, kinds in offers.items()}, "F16") + spare
        assert 0.93 * size("theirs.gguf") < most <= size("theirs.gguf"), scheme


@pytest.mark.parametrize(
    ("family", "flags", "sizes"),
    [
        ("mixtral", "--experts 1 --width 0.5", {"expert_count": 3, "feed_forward_length": 128}),
        ("gemma2", "--layers 2", {"block_count": 2}),
        ("llama", "--heads 0.5", {"attention.head_count": 2, "attention.key_length": 32}),
    ],
)
def test_a_file_without_some_parts_is_measured_against_the_original(family, flags, sizes, command):
    kinds = ["sliding_attention", "full_attention"] * 2
    saved(family, **({"num_hidden_layers": 4, "layer_types": kinds} if family == "gemma2" else {}))
    after = command(f"{GIVEN} --out small.gguf --scheme Q8_0 --solver fast {flags}")["rows"][
        "after"
    ]
    found = {k.partition(".")[2]: x for k, x in llama_cpp.metadata_of(Path("small.gguf")).items()}
    assert sizes.items() <= found.items()
    row = command(f"evaluate model small.gguf {SHORT} --data prose.txt")["rows"]["prose.txt"]
    assert min(after["kl"], row["kl"]) > 0.01  # far more than Q8_0 alone loses


@needs_llama_cpp
def test_llama_cpp_runs_a_file_without_some_parts_as_transformers_runs_the_folder(command):
    saved("mixtral", num_hidden_layers=3)
    removing = f"{GIVEN} --layers 1 --experts 1 --width 0.5 --solver fast"
    command(f"{removing} --out narrow")
    command(f"{removing} --out small.gguf --scheme Q8_0")
    narrow = transformers.AutoModelForCausalLM.from_pretrained("narrow")
    assert llama_cpp.distance(Path("small.gguf"), narrow).median() < 0.1
