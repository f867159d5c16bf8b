import itertools

from sparsefn.base import progress as module
from sparsefn.base.progress import logging_every_stage, progress


def test_a_log_gets_nothing_of_short_work_unless_it_asks(capsys):
    assert list(progress("ab", "Spelling")) == ["a", "b"]
    assert capsys.readouterr() == ("", "")
    with logging_every_stage():
        list(progress("ab", "Spelling"))
    assert capsys.readouterr() == ("", "Spelling: 0/2\nSpelling: 2/2 in 0:00:00\n")


def test_a_log_gets_the_count_and_the_time_left_of_long_work(capsys, monkeypatch):
    clock = type("Clock", (), {"monotonic": itertools.count(0, 15).__next__})
    monkeypatch.setattr(module, "time", clock)
    list(progress(iter(range(4)), "Solving", 4))
    assert capsys.readouterr().err.splitlines() == [
        "Solving: 2/4 in 0:00:30, about 0:00:30 left",
        "Solving: 4/4 in 0:01:15",
    ]
