"""An output replaces only an earlier output of its kind, unless `overwrite=True`."""

import csv
import errno
import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import sparsefn as sf
from sparsefn.base import outputs
from sparsefn.export.onnx import tracing, writing
from sparsefn.reporting.page import Report

STORED = Path(__file__).with_name("storage")
MODEL = nn.Sequential(nn.Linear(4, 2))


def export_onnx(path, **options):
    sf.export.onnx(MODEL, sf.params(MODEL), torch.ones(2, 4), path, **options)


@pytest.fixture(scope="module")
def writers():
    return {
        "tree": lambda path, **options: sf.save(path, sf.params(MODEL), **options),
        "table": sf.Table({"a": {"bits": 4}}, 'a "title"').save,
        "report": sf.report(MODEL, sf.params(MODEL)).save,
        "onnx": export_onnx,
    }


@pytest.fixture(params=["tree", "table", "report", pytest.param("onnx", marks=pytest.mark.slow)])
def write(request, writers):
    return writers[request.param]


def test_the_users_file_is_replaced_only_on_request(write, tmp_path):
    path, link = tmp_path / "thesis", tmp_path / "link"
    path.write_text("mine")
    link.symlink_to(path)
    for name in (path, link):
        with pytest.raises(ValueError, match=rf"{name.name} exists and is not.*overwrite=True"):
            write(name)
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)
    write(link, overwrite=True)
    assert link.is_symlink()
    assert path.read_bytes() != b"mine"


def test_an_empty_file_and_an_earlier_output_are_replaced(write):
    with tempfile.NamedTemporaryFile() as file:
        write(file.name)
        first = Path(file.name).stat()
        write(file.name)
        assert first.st_size > 0
        assert Path(file.name).stat().st_ino != first.st_ino


def test_one_kind_of_output_does_not_replace_another(writers, tmp_path):
    shutil.copy(STORED / "first-release/model.onnx", tmp_path / "onnx")
    for kind in ("tree", "table", "report"):
        writers[kind](tmp_path / kind)
    for kind, write in writers.items():
        for other in writers.keys() - {kind}:
            with pytest.raises(ValueError, match="exists and is not"):
                write(tmp_path / other)


def test_a_place_that_cannot_be_written_is_one_line(write, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError) as caught:
        write(tmp_path / "file/out")
    assert str(caught.value) == f"could not write {tmp_path}/file/out: Not a directory"


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_is_not_taken_for_an_empty_file(write, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe"):
        write(tmp_path / "pipe", overwrite=True)
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device", "scratch"),
        safetensors.SafetensorError("I/O error:\nNo space left on device"),
        Exception("No space left on device (os error 28)"),
    ],
)
def test_a_librarys_write_error_names_the_output_and_leaves_nothing(error, tmp_path):
    path, kind = tmp_path / "new/out", outputs.FileKind("ours", lambda _: True)
    one_line = rf"\Acould not write {path}: .*No space left on device.*\Z"
    with pytest.raises(OSError, match=one_line), outputs.replacing_file(path, kind):
        raise error
    assert not list(tmp_path.iterdir())


def test_an_input_is_known_under_any_spelling(tmp_path):
    source, kind = tmp_path / "in", outputs.FileKind("ours", lambda _: True)
    source.write_text("ours")
    (tmp_path / "link").symlink_to(source)
    for name in (tmp_path / "link", tmp_path / ".." / tmp_path.name / "in"):
        with pytest.raises(ValueError, match="one of the inputs"):
            outputs.check_file(name, kind, inputs=[source])
        outputs.check_file(name, kind, inputs=[source], overwrite=True)


def test_plain_safetensors_are_the_users_and_a_truncated_checkpoint_is_ours(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"sparsefn": torch.ones(2)}, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"not a file that sf\.save wrote"):
        sf.save(path, 1)
    for version in (1, 2):
        path.write_bytes((STORED / f"version-{version}.safetensors").read_bytes()[:100])
        sf.save(path, version)
        assert sf.load(path) == version


def test_a_report_without_a_generator_tag_is_known_by_its_style(writers, tmp_path):
    writers["report"](path := tmp_path / "report.html")
    path.write_text(path.read_text().replace("generator", "earlier"))
    Report("<!doctype html><p>The user's page", {}).save(path)
    with pytest.raises(ValueError, match="not a report"):
        writers["report"](path)


@pytest.mark.slow
def test_onnx_from_the_first_release_is_told_from_torchs_own(tmp_path):
    path = Path(shutil.copy(STORED / "first-release/model.onnx", tmp_path))
    plain = onnx.load(path)
    export_onnx(path)
    assert onnx.load(path).producer_name == "sparsefn"
    for tensor in plain.graph.initializer:
        tensor.name = tensor.name.replace("/", ".")
    onnx.save(plain, path)
    with pytest.raises(ValueError, match="not an ONNX file that sparsefn wrote"):
        export_onnx(path)


@pytest.mark.slow
def test_onnx_removes_only_the_weights_that_its_earlier_file_used(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    mine = {tmp_path / "m.onnx.original.weights", tmp_path / "m.onnx.20240101.weights"}
    for file in mine:
        file.write_text("mine")
    model = nn.Linear(64, 64)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_LARGEST", 0)
        sf.export.onnx(model, sf.params(model), torch.ones(2, 64), path)
    assert len(list(tmp_path.iterdir())) == 4
    export_onnx(path)
    assert set(tmp_path.iterdir()) == {path, *mine}


@pytest.mark.slow
def test_a_bare_layer_from_the_first_release_is_told_from_torchs_own(tmp_path):
    path = Path(shutil.copy(STORED / "first-release/bare-linear.onnx", tmp_path))
    export_onnx(path)
    with tracing.quiet():
        torch.onnx.export(MODEL[0], (torch.ones(2, 4),), path, verbose=False)
    with pytest.raises(ValueError, match="not an ONNX file that sparsefn wrote"):
        export_onnx(path)


@pytest.mark.parametrize("name", ["run_0.5", "layers.v1"])
def test_a_dot_in_a_name_is_no_format(write, name, tmp_path):
    write(tmp_path / name)
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("tree", "m.onnx"), ("table", "t.xlsx"), ("report", "r.pdf"), ("onnx", "m.GGUF")],
)
def test_a_suffix_that_names_another_format_is_refused(kind, name, writers, tmp_path):
    with pytest.raises(ValueError, match=f"cannot be written as {Path(name).suffix}"):
        writers[kind](tmp_path / name, overwrite=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "delimiter"), [("t.CSV", ","), ("t.tsv", "\t")])
def test_a_spreadsheet_gets_text_as_text_and_numbers_as_numbers(name, delimiter, tmp_path):
    rows = {
        "0.weight": {"change": -1 / 3, "@note": 'naïve, "quoted"\nline', "shape": (2, 3)},
        "=SUM(A1)": {"change": 12345678, "@note": "2:4"},
        "007": {"change": math.nan, "@note": " -1"},
        "7": {"@note": "+cmd"},
    }
    for _ in range(2):
        sf.Table(rows, "title", {"bytes": 1}).save(tmp_path / name)
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter)) == [
            ["name (sparsefn)", "change", "'@note", "shape"],
            ["0.weight", repr(-1 / 3), 'naïve, "quoted"\nline', "[2, 3]"],
            ["'=SUM(A1)", "12345678", "'2:4", ""],
            ["'007", "", "' -1", ""],
            ["7", "", "'+cmd", ""],
        ]


def test_a_table_saved_as_json_is_its_json_and_other_json_is_the_users(tmp_path):
    table, path = sf.Table({"=a": {"bits": 4}}, "T"), tmp_path / "t.json"
    table.save(path)
    assert json.loads(path.read_text()) == {"title": "T", "summary": {}, "rows": table}
    path.write_text(json.dumps({"title": "My notes", "rows": []}, indent=1))
    with pytest.raises(ValueError, match="not a table"):
        table.save(path)
