import pytest
import torch

from sparsefn.base.memory import cgroup_room, free_bytes


def written(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_cgroup_leaves_its_limit_less_what_cannot_be_reclaimed(tmp_path):
    files = {"proc/self/cgroup": "0::/jobs/mine\n", "sys/fs/cgroup/jobs/mine/memory.max": "max\n"}
    files |= {
        f"sys/fs/cgroup/jobs/memory.{key}": text
        for key, text in (("max", "1000\n"), ("current", "700\n"), ("stat", "inactive_file 200\n"))
    }
    assert list(cgroup_room(written(tmp_path, files))) == [500]


def test_so_does_one_of_the_first_version_in_a_container(tmp_path):
    files = {"proc/self/cgroup": "4:cpu,cpuacct:/a\n3:memory:/docker/abc\n"}
    files |= {
        f"sys/fs/cgroup/memory/memory.{key}": text
        for key, text in (("limit_in_bytes", "900"), ("usage_in_bytes", "100"), ("stat", "rss 9"))
    }
    assert list(cgroup_room(written(tmp_path, files))) == [800]
    assert not list(cgroup_room(tmp_path / "elsewhere"))


@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_a_limit_on_the_process_counts(kind, field, monkeypatch):
    psutil = pytest.importorskip("psutil")
    if not hasattr(psutil, kind):
        pytest.skip("this system has no such limit")
    limits = {getattr(psutil, kind): getattr(psutil.Process().memory_info(), field) + 2**27}
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda _, kind: [limits.get(kind, psutil.RLIM_INFINITY)] * 2
    )
    assert free_bytes(torch.device("cpu")) == pytest.approx(2**27, rel=0.1)
