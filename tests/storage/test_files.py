import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefn as sf
from sparsefn.formats.packing import pack, unpack
from sparsefn.storage import files
from tests.support import INT4, INT8, assert_same


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def compressed(w, *links):
    tx = sf.chain(*links)
    return sf.finalize(tx, *sf.oneshot(tx, {"w": w}))


def rewrite(path, change):
    """Edit the header as another writer might, with a checksum to match."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["sparsefn"])
    stored = {key: t.clone() for key, t in safetensors.torch.load_file(path).items()}
    change(header)
    header["crc32"] = files._checksum(header, stored)
    safetensors.torch.save_file(stored, path, {"sparsefn": json.dumps(header)})


@given(st.integers(1, 8), st.lists(st.integers(0, 255), max_size=30))
def test_packing_is_one_little_endian_number(bits, numbers):
    numbers = [number % 2**bits for number in numbers]
    packed = pack(torch.tensor(numbers, dtype=torch.uint8), bits)
    whole = sum(number << (place * bits) for place, number in enumerate(numbers))
    assert bytes(packed.tolist()) == whole.to_bytes(math.ceil(len(numbers) * bits / 8), "little")
    assert unpack(packed, bits, len(numbers)).tolist() == numbers


def test_every_kind_of_leaf_and_container_comes_back(path):
    base = torch.randn(4, 6)
    tensors = {
        "z": base,
        "views": [base.T, base[1], base[:, ::2], base[0, 0], torch.ones(1).expand(3)],
        "a:mask": (base > 0, torch.tensor(True), torch.ones(0, 3, dtype=torch.bool)),
        "__metadata__": {3: torch.empty(0, 2), "": torch.randn(3, dtype=torch.complex128).conj()},
        "kinds": [base.to(d) for d in (torch.bfloat16, torch.float16, torch.int64, torch.uint8)],
    }
    plain = [None, 2**70, -0.1, math.inf, True, "naïve ☃", {}, [], ()]
    sf.save(path, (tensors, plain))
    loaded, values = sf.load(path)
    assert_same(loaded, tensors)
    assert list(loaded) == list(tensors)
    assert repr(values) == repr(plain)


def test_like_restores_records_and_checks_the_leaves(path):
    @dataclasses.dataclass(frozen=True)
    class Run:
        pair: tuple
        epoch: int

    Pair = namedtuple("Pair", "w b")
    sf.save(path, Run(Pair(torch.ones(1), None), 7))
    assert sf.load(path) == {"pair": {"w": 1, "b": None}, "epoch": 7}
    run = sf.load(path, like=Run(Pair(torch.zeros(1), None), 0))
    assert (run.pair.w, run.epoch) == (1, 7)
    for pair, message in [
        (Pair(torch.ones(2), None), r"'pair\.w' with shape \(1,\)"),
        (Pair(torch.ones(1).half(), None), "torch.float32 where torch.float16"),
        ({"w": torch.ones(1)}, r"unexpected 'pair\.b'"),
    ]:
        with pytest.raises(ValueError, match=f"another model or chain.*{message}"):
            sf.load(path, like=Run(pair, 0))


@pytest.mark.parametrize(
    ("links", "size"),
    [
        ([sf.prune("*", 0.9)], 125_000 + 400_000),
        ([sf.prune("*", 0.9), sf.quantize("*", INT4)], 125_000 + 50_000 + 4000),
        ([sf.quantize("*", sf.formats.integer(3))], 375_000 + 4000),
    ],
)
def test_a_file_holds_only_packed_survivors(path, links, size):
    small = compressed(torch.randn(1000, 1000), *links)
    sf.save(path, small)
    assert size < path.stat().st_size < size + 1000
    assert_same(sf.load(path)["w"].values, small["w"].values)


def test_tied_tensors_are_stored_once_and_stay_tied(path):
    w = torch.randn(100, 100)
    sf.save(path, {"a": w, "b": w.detach()})
    loaded = sf.load(path)
    assert loaded["a"] is loaded["b"]
    assert path.stat().st_size < 41_000


def test_other_tools_can_read_it_and_equal_trees_give_equal_bytes(path):
    tree = {"fc": {"weight": torch.randn(2, 2)}}
    sf.save(path, tree)
    first = path.read_bytes()
    assert_same(safetensors.torch.load_file(path), {"fc.weight": tree["fc"]["weight"]})
    sf.save(path, tree)
    assert path.read_bytes() == first


def test_a_version_1_run_with_quantized_inputs_resumes():
    saved = sf.load(Path(__file__).with_name("version-1-state.safetensors"))
    int4, int8, linear = sf.formats.integer(4), sf.formats.integer(8), torch.nn.functional.linear
    tx = sf.chain(sf.sgd(0.1, 0.9), *(sf.quantize(name, int4, activations=int8) for name in "ab"))

    def loss_fn(params):
        return linear(linear(saved["x"], params["a"]).tanh(), params["b"]).square().mean()

    assert list(saved["run"][1]) == list(tx.links)
    loss = sf.make_step(loss_fn, tx, compile=False)(*saved["run"])[2]
    torch.testing.assert_close(loss, saved["next loss"])


def test_a_version_1_file_opens():
    tree = sf.load(Path(__file__).with_name("version-1.safetensors"))
    assert {name: leaf.tolist() for name, leaf in sf.dense(tree["small"]).items()} == {
        "pruned": [[0, -4, 0, 3]],
        "int4": [[0, -7, 0, 3], [14, 0, -6, 0]],
        "uint2": [[-1, 0, 2, 6]],
    }
    run = sf.apply(lambda p, x: x @ p["int4"].T, tree["small"])
    assert run(torch.tensor([[1.4, 0, 0, 200]])).tolist() == [[381, 14]]
    assert tree["mask"].tolist() == [True, False, True]
    assert tree["rest"] == [(1, "two", None), {3: torch.tensor(1 + 2j)}]
    assert tree["tied"] is tree["mask"]


def test_a_version_2_file_opens_with_its_recipe_and_its_run_resumes():
    path = Path(__file__).with_name("version-2.safetensors")
    tree, recipe = sf.load(path), sf.recipes.load(path)
    assert_same(sf.dense(tree["small"]), tree["dense"])
    assert recipe.data["chain"][0] == {"prune": {"sparsity": 0.5}}
    tx = recipe.build(torch.nn.Sequential(torch.nn.Linear(4, 2)), learning_rate=0.1)
    step = sf.make_step(
        lambda p, x: (x @ p["0.weight"].T + p["0.bias"]).square().mean(), tx, compile=False
    )
    params, state = tree["run"]
    for _ in range(2):
        params, state, _ = step(params, state, torch.arange(8.0).view(2, 4) / 8)
    torch.testing.assert_close(params, tree["two steps later"])


@pytest.mark.parametrize("version", [b"3", b"2", b"1"])
def test_the_checksum_covers_the_recipe_whatever_version_the_file_claims(path, version):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    tx = sf.recipes.load("chain: [prune: {sparsity: 0.25}]").build(model, optimizer=False)
    sf.save(path, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    assert sf.recipes.load(path).data["chain"] == [{"prune": {"sparsity": 0.25}}]
    claimed = path.read_bytes().replace(b'version\\":3', b'version\\":' + version)
    assert b'version\\":' + version in claimed
    path.write_bytes(claimed.replace(b"0.25", b"0.75"))
    for read in (sf.load, sf.recipes.load):
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            read(path)


def test_a_model_folder_is_read_as_transformers_reads_it(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    safetensors.torch.save_file({"mine": torch.ones(2, 2)}, tmp_path / "extra.safetensors")
    assert set(sf.analysis.checkpoint(tmp_path)) == {"w", "mine"}
    (tmp_path / "config.json").write_text("{}")
    assert set(sf.analysis.checkpoint(tmp_path)) == {"w"}
    (tmp_path / "model.safetensors").unlink()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "gone.safetensors"}}')
    with pytest.raises(FileNotFoundError, match=r"lists .*gone\.safetensors"):
        sf.analysis.checkpoint(tmp_path)
    index.write_text('{"weight_map": {}}')
    with pytest.raises(ValueError, match="damaged"):
        sf.analysis.checkpoint(tmp_path)


@pytest.mark.slow
def test_any_cut_or_flipped_byte_is_noticed(path):
    small = compressed(torch.randn(4, 4), sf.prune("*", 0.5), sf.quantize("*", INT8))
    sf.save(path, small)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|did not write"):
                sf.load(path)


def test_foreign_and_newer_files_say_which_they_are(path):
    torch.save({"w": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        sf.load(path)
    safetensors.torch.save_file({"w": torch.ones(2)}, path)
    with pytest.raises(ValueError, match=r"safetensors\.torch\.load_file"):
        sf.load(path)
    sf.save(path, {}, overwrite=True)
    rewrite(path, lambda header: header.update(version=99))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        sf.load(path)
    with pytest.raises(FileNotFoundError):
        sf.load(path.with_name("absent"))


@pytest.mark.parametrize("link", [sf.prune("*", 0.5), sf.quantize("*", INT8)])
@pytest.mark.parametrize("shape", [[10**6, 10**6], [2**70, 1], [-4, -4], [4.0, 4], "big"])
def test_a_huge_claimed_shape_is_refused_unallocated(path, link, shape):
    sf.save(path, compressed(torch.randn(4, 4), link))
    rewrite(path, lambda header: header["tree"]["dict"][0][1]["compressed"].update(shape=shape))
    with pytest.raises(ValueError, match=r"damaged.*(claimed for|no shape)"):
        sf.load(path)


def test_nesting_is_limited_both_ways(path):
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="deeper than 64"):
        sf.save(path, loop)
    header = '{"version":1,"crc32":"0","tree":' + "[" * 10**5 + "]" * 10**5 + "}"
    safetensors.torch.save_file({}, path, {"sparsefn": header})
    with pytest.raises(ValueError, match="damaged"):
        sf.load(path)


def test_an_object_is_refused_by_name_and_the_earlier_file_stays(path):
    sf.save(path, {"w": 1})
    with pytest.raises(TypeError, match="'model' is a Linear"):
        sf.save(path, {"model": torch.nn.Linear(1, 1)})
    assert sf.load(path) == {"w": 1}


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("fate", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_failed_write_leaves_the_earlier_file_whole(path, fate):
    sf.save(path, {"w": 1})
    script = f"""
import resource, signal, torch, sparsefn as sf
signal.signal(signal.SIGXFSZ, signal.{fate})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
sf.save({str(path)!r}, torch.ones(10_000))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert sf.load(path) == {"w": 1}
    if fate == "SIG_DFL":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError: could not write" in result.stderr
        assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_saving_keeps_links_and_permissions(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    sf.save(path, 1)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    sf.save(link, 2)
    assert (link.is_symlink(), sf.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)
