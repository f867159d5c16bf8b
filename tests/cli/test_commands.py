import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers as hf

import sparsefn as sf
from sparsefn.cli import compression
from sparsefn.cli.main import main
from tests.export.test_huggingface import llama
from tests.recipes.test_importers import GRADUAL, tagged


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{at}": at for at in range(48)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    llama().save_pretrained("model")
    (tmp_path / "text.txt").write_text(" ".join(f"w{at}" for at in torch.randint(48, (600,))))
    (tmp_path / "recipe.yaml").write_text(
        tagged(f"GMPruning {GRADUAL}", "SetLearningRate learning_rate: 0.1")
    )

    def run(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return run


COMPRESS = "compress model --data text.txt --length 32 --out"


@pytest.mark.slow
def test_compress_inspect_and_report(run, tmp_path):
    code, out, _ = run(f"{COMPRESS} small --sparsity 2:4 --bits 4 --json")
    before, after = json.loads(out)["rows"].values()
    assert code == 0
    assert after["bytes"] < before["bytes"] / 2
    assert after["perplexity"] == pytest.approx(before["perplexity"], 0.05)
    model, ids = (
        hf.AutoModelForCausalLM.from_pretrained("small"),
        hf.AutoTokenizer.from_pretrained("small")("w1 w2"),
    )
    model(torch.tensor([ids.input_ids]))
    assert ((model.model.layers[0].mlp.up_proj.weight.view(-1, 4) == 0).sum(1) >= 2).all()
    assert len({file.stat().st_mode for file in (tmp_path / "small").iterdir()}) == 1
    assert run(f"{COMPRESS} again --recipe small")[0] == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == (
        tmp_path / "small/model.safetensors"
    ).read_bytes()
    row = json.loads(run("inspect small --json")[1])["rows"]["model.layers.0.mlp.up_proj.weight"]
    assert (row["format"], row["sparsity"] >= 0.5) == ("int4", True)
    assert run("report model small --data text.txt --length 16")[0] == 0
    assert "int4" in (tmp_path / "report.html").read_text()


def test_recipes(run, tmp_path):
    assert "prune: 1" in run("recipe check recipe.yaml")[1]
    assert run("recipe convert recipe.yaml --out ours.yaml --set final_sparsity=0.5")[0] == 0
    assert sf.recipes.load("ours.yaml") == sf.recipes.load("recipe.yaml", final_sparsity=0.5)
    curves = json.loads(run("recipe plot ours.yaml --steps-per-epoch 1 --json")[1])["rows"]
    assert [row["values"] for row in curves.values()] == [
        [0, 1, 2, 3],
        [0, 0.25, 0.46875, 0.5],
        [0.1] * 4,
    ]
    assert run("recipe plot ours.yaml")[0] == 0
    assert (tmp_path / "recipe.png").read_bytes()[1:4] == b"PNG"
    assert json.loads(run("recipe schema")[1]) == sf.recipes.json_schema()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{COMPRESS} small --recipe recipe.yaml --bits 4", "either --recipe or --bits"),
        (f"{COMPRESS} small --scheme W8A8 --bits 4", "either --scheme or --bits"),
        (f"{COMPRESS} small --scheme W4", "no scheme 'W4'"),
        (f"{COMPRESS} small --solver best", "--solver must be one of"),
        (f"{COMPRESS} small --solver wanda", "nothing to do"),
        (f"{COMPRESS} small --solver awq --stream", "whole model in memory"),
        (f"{COMPRESS} small --ignore up_prj", "up_prj"),
        (f"{COMPRESS} small --kv-cache int3", "--kv-cache"),
        (f"{COMPRESS} small --device abacus", "cannot be used"),
        (f"{COMPRESS} small --data nothing.txt", "nothing.txt does not exist"),
        ("evaluate model text.txt", "damaged"),
        (f"{COMPRESS} model --bits 4", "model exists and is one of the inputs"),
        (f"{COMPRESS} model --overwrite --stream", "read until the end"),
        (f"{COMPRESS} small --sparsity 50", "like 0.5"),
        (f"{COMPRESS} small --bits 4 --group 24", "do not divide"),
        (f"{COMPRESS} small --bits 4 --length 400", "more text"),
        (f"{COMPRESS} small --bits 9", "--bits"),
        (f"{COMPRESS} text.txt/small --bits 4", "could not write text.txt/small"),
        (f"{COMPRESS} small.gguf --bits 4", "--bits does not go with a GGUF file"),
        ("report model small --out text.txt", "--overwrite"),
        ("report model small --out page.pdf", ".html"),
        ("recipe plot recipe.yaml --out recipe.yaml", "--overwrite"),
        ("recipe plot recipe.yaml --out plot.html", ".png or .svg or .pdf"),
        ("inspect text.txt", "damaged"),
        ("inspect nothing", "No such file"),
        ("recipe check text.txt", "holds no recipe"),
        ("recipe convert recipe.yaml --out recipe.yaml", "overwrite"),
    ],
)
def test_an_error_is_one_line(line, message, run, tmp_path):
    code, out, err = run(line)
    assert (code > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err
    assert not (tmp_path / "small").exists()


@pytest.mark.slow
def test_it_runs_as_a_module():
    assert "compress" in subprocess.check_output(
        [sys.executable, "-m", "sparsefn", "--help"], text=True
    )


def test_options_that_would_do_nothing_and_damaged_models_are_refused(run, tmp_path):
    assert "--set changes" in run(f"{COMPRESS} out --bits 4 --set a=1")[2]
    assert "--group goes" in run(f"{COMPRESS} out --sparsity 0.5 --group 8")[2]
    assert "no folder" in run("compress ./nope --data text.txt --bits 4 --out out")[2]
    (tmp_path / "model/model.safetensors").write_bytes(b"cut")
    assert "damaged" in run(f"{COMPRESS} out --bits 4")[2]


@pytest.mark.parametrize("mine", ["model.safetensors", "tokenizer.json", "sparsefn.yaml"])
def test_compress_refuses_the_users_files_before_it_solves(mine, run, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / mine).write_text("mine")
    monkeypatch.setattr(compression, "oneshot", lambda *_: pytest.fail("the long work began"))
    code, _, err = run(f"{COMPRESS} other --bits 4")
    assert (code, mine in err, "--overwrite" in err) == (1, True, True)
    assert [file.read_text() for file in (tmp_path / "other").iterdir()] == ["mine"]


def test_compress_replaces_its_earlier_output_and_another_model_only_on_request(run, tmp_path):
    shutil.copytree("model", "other")
    line = f"{COMPRESS} other --samples 1"
    assert run(f"{line} --bits 8 --overwrite")[0] == 0
    assert run(f"{line} --bits 4")[0] == 0
    assert "int4" in run("inspect other")[1]
    assert "one of the inputs" in run(f"{line} --recipe other/sparsefn.yaml")[2]


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_a_plot_replaces_a_plot_but_not_the_users_picture(suffix, start, run, tmp_path):
    line, picture = f"recipe plot recipe.yaml --out plot.{suffix}", tmp_path / f"plot.{suffix}"
    picture.write_bytes(start + b" mine")
    assert (run(line)[0], picture.read_bytes()) == (1, start + b" mine")
    assert run(f"{line} --overwrite")[0] == 0
    assert run(f"{line} --set final_sparsity=0.5")[0] == 0
    assert picture.read_bytes().startswith(start)


def test_convert_replaces_the_users_file_or_its_source_only_on_request(run, tmp_path):
    (tmp_path / "mine.yaml").write_text("chain: [keep_zeros]")
    for name in ("mine.yaml", "recipe.yaml"):
        line, before = f"recipe convert recipe.yaml --out {name}", (tmp_path / name).read_text()
        assert ("--overwrite" in run(line)[2], (tmp_path / name).read_text()) == (True, before)
        assert run(f"{line} --overwrite")[0] == 0
        assert "sparsefn: 1" in (tmp_path / name).read_text()
