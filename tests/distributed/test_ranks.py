"""Each check of `on_ranks` runs under torchrun, with gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsefn as sf

LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
# By the number of ranks, in order: two save and are killed, and three resume.
CHECKS = {
    2: """data_parallel attached fsdp_in_practice errors_on_all_ranks tensor_parallel_step calibration
    no_gathering saving""".split(),
    3: "resuming sharded empty_shards clipping attached".split(),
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
