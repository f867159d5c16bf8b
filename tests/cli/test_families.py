"""Every family through the command, against transformers' own loader."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sparsefn as sf
from tests.cli.folders import logits, saved
from tests.families import FAMILIES, IDS, MULTIMODAL, OTHER_FAMILIES

pytestmark = pytest.mark.slow
SHORT = "--length 24 --samples 4"


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("family", FAMILIES + OTHER_FAMILIES)
def test_a_family_gives_one_folder_in_memory_and_streamed(family, command):
    model = saved(family)
    Path("model/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    if family in MULTIMODAL:
        Path("model/preprocessor_config.json").write_text('{"size": 28}')
    held = command(f"compress model --out held {SHORT}")
    streamed = command(f"compress model --out streamed --stream {SHORT}")
    assert (held["summary"]["streamed"], streamed["summary"]["streamed"]) == (False, True)
    assert held["rows"]["after"]["bytes"] < held["rows"]["before"]["bytes"]
    assert 0 < held["rows"]["after"]["kl"] < 0.05
    for key, tolerance in (("perplexity", 0.02), ("kl", 0.3), ("bytes", 0)):
        found, wanted = (table["rows"]["after"][key] for table in (streamed, held))
        assert found == pytest.approx(wanted, rel=tolerance)

    assert sorted(file.name for file in Path("held").iterdir()) == sorted(
        file.name for file in Path("streamed").iterdir()
    )
    files = [load_file(f"{out}/model.safetensors") for out in ("held", "streamed")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    for name in ("config.json", "generation_config.json", "sparsefn.yaml"):
        assert Path("held", name).read_text() == Path("streamed", name).read_text()
    assert Path("held/chat_template.jinja").exists()
    assert Path("held/preprocessor_config.json").exists() == (family in MULTIMODAL)

    loaded = type(model).from_pretrained("streamed")
    assert 0 < error(logits(loaded, IDS), logits(model, IDS)) < 0.4
    leaves = sf.load("streamed")
    floats = {name for names in held["summary"]["float"].values() for name in names}
    assert all(torch.equal(leaves[name], model.get_parameter(name)) for name in floats)
    experts = [n for n, x in model.named_parameters() if ".experts." in n and x.ndim == 3]
    assert all(isinstance(leaves[name], sf.Compressed) or name in floats for name in experts)
    assert family in OTHER_FAMILIES or floats.isdisjoint(experts)


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_an_embedding_that_scales_its_rows_is_quantized(scheme, command):
    model = saved("gemma3")
    command(f"compress model --out small --scheme {scheme} --embeddings {SHORT}")
    loaded = type(model).from_pretrained("small")
    assert 0 < error(logits(loaded, IDS), logits(model, IDS)) < 0.4
