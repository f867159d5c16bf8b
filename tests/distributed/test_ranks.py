"""Each check of `on_ranks` runs under torchrun, with gloo on the loopback interface."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import HuggingFaceStorageWriter

import sparsefn as sf

LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
# By the number of ranks, in order: two save and are killed, and three resume.
CHECKS = {
    2: """data_parallel attached fsdp_in_practice errors_on_all_ranks tensor_parallel_step calibration
    own_text no_gathering saving""".split(),
    3: "resuming sharded empty_shards gguf_types clipping attached".split(),
    4: "sharded clipping attached".split(),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("ranks"), {}
    for ranks, checks in CHECKS.items():
        launch = f"-m torch.distributed.run {LOOPBACK} --nproc-per-node {ranks}"
        logs[ranks] = subprocess.run(
            [sys.executable, *launch.split(), "-m", "tests.distributed.on_ranks", folder, *checks],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=900,
        )
    return folder, logs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "check"), [(n, check) for n, checks in CHECKS.items() for check in checks]
)
def test_on_every_rank(ranks, check, results):
    folder, logs = results
    files = sorted(folder.glob(f"{ranks}-*.json"))
    assert len(files) == ranks, logs[ranks].stderr[-3000:]
    for file in files:
        problem = json.loads(file.read_text())[check]
        assert not problem, problem
    assert (logs[ranks].returncode != 0) == ("saving" in CHECKS[ranks])


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    sf.distributed.save(tmp_path, {"w": torch.ones(2), "none": torch.ones(0)})
    assert sf.distributed.load(tmp_path, like={"w": torch.zeros(2), "none": torch.ones(0)})[
        "w"
    ].tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"another model.*'w' as torch.float32 \[2\]"):
        sf.distributed.load(tmp_path, like={"w": torch.zeros(3), "none": torch.ones(0)})
    shard = next(tmp_path.glob("*/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="damaged"):
        sf.distributed.load(tmp_path, like={"w": torch.zeros(2), "none": torch.ones(0)})


def saved_value(folder):
    return sf.distributed.load(folder, like={"w": torch.zeros(3), "epoch": 0})["w"].tolist()


def test_saving_again_keeps_one_checkpoint_and_all_of_the_users_files(tmp_path):
    name = "shard-00001-model-00001-of-00001.safetensors"
    mine = [tmp_path / "first" / name, tmp_path / "second" / "notes.txt"]
    for file in mine:
        file.parent.mkdir()
        file.write_text("mine")
    for epoch in range(3):
        sf.distributed.save(tmp_path, {"w": torch.full([3], float(epoch)), "epoch": epoch})
    assert saved_value(tmp_path) == [2, 2, 2]
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert len(list(tmp_path.glob("*/*"))) == len(mine) + 1


def test_a_version_1_checkpoint_loads_and_can_be_saved_over(tmp_path):
    stored = Path(__file__).parents[1] / "storage/first-release/checkpoint"
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "first/notes.txt").write_text("mine")
    assert saved_value(folder) == [0, 1, 2]
    sf.distributed.save(folder, {"w": torch.ones(3), "epoch": 2})
    assert saved_value(folder) == [1, 1, 1]
    assert [file.name for file in (folder / "first").iterdir()] == ["notes.txt"]


def test_another_programs_index_is_replaced_only_on_request(tmp_path):
    (tmp_path / "latest.json").write_text('{"step": 5}')
    tree = {"w": torch.ones(3), "epoch": 2}
    with pytest.raises(ValueError, match=r"latest\.json exists.*overwrite=True"):
        sf.distributed.save(tmp_path, tree)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"step": 5}']
    sf.distributed.save(tmp_path, tree, overwrite=True)
    assert saved_value(tmp_path) == [1, 1, 1]


def test_a_full_disk_is_one_line_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sf.distributed.save(tmp_path, {"w": torch.ones(3), "epoch": 1})
    monkeypatch.setattr(HuggingFaceStorageWriter, "write_data", full)
    with pytest.raises(OSError, match="No space") as caught:
        sf.distributed.save(tmp_path, {"w": torch.zeros(3), "epoch": 2})
    assert str(caught.value) == f"could not write {tmp_path}: No space left on device"
    assert saved_value(tmp_path) == [1, 1, 1]
