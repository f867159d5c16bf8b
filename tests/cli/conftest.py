import json

import pytest
import torch

from sparsefn.cli.main import main
from tests.cli.folders import words


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command that must succeed, in a folder with text.txt, and gives its JSON."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(words(torch.randint(13, 96, (600,))))

    def run(line):
        capsys.readouterr()
        status, (out, run.log) = main([*line.split(), "--json"]), capsys.readouterr()
        assert status == 0, run.log
        return json.loads(out)

    return run
