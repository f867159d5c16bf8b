import pytest
import torch

from sparsefn.cli import windows
from sparsefn.cli.records import Chat
from sparsefn.cli.windows import split_windows, windows_of
from tests.cli.folders import ASSISTANT, BOS, END, USER, tokenizer, words


def listed(found):
    return [row for window in found for row in window.tolist()]


def chat(*turns):
    return Chat([{"role": role, "content": content} for role, content in turns])


def test_each_window_and_each_document_begins_with_one_bos():
    texts = [words(range(20, 25)), "w1 w30", [40, 41]]
    assert listed(windows_of(tokenizer(), texts, 4, 9)) == [
        [BOS, 20, 21, 22],
        [BOS, 23, 24, BOS],
        [BOS, 30, BOS, 40],
        [BOS, 41],
    ]
    assert listed(windows_of(tokenizer(bos=False), texts[:1], 3, 9)) == [[20, 21, 22], [23, 24]]


def test_a_chat_goes_through_the_template_if_there_is_one():
    given = [chat(("user", "w20"), ("assistant", "w21"))]
    wanted = [BOS, USER, 20, END, ASSISTANT, 21, END]
    assert listed(windows_of(tokenizer(), given, 9, 1)) == [wanted]
    assert listed(windows_of(tokenizer(None), given, 9, 1)) == [[BOS, 20, 21]]


@pytest.mark.parametrize(
    "body",
    [
        "{{ raise_exception('no') if m.role == 'system' else m.content }}",
        "{% for part in m.content %}{{ part.text }} {% endfor %}",
    ],
    ids=["no system role", "only parts"],
)
def test_a_chat_takes_the_form_that_the_template_wants(body):
    picky = tokenizer("{% for m in messages %}" + body + "{% endfor %}")
    given = [chat(("system", "w20"), ("user", "w21"))]
    assert listed(windows_of(picky, given, 9, 1)) == [[BOS, 20, 21]]


def test_a_chat_that_the_template_refuses_is_named():
    refusing = tokenizer("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ValueError, match=r"begins 'w20' \(roles must alternate\)"):
        windows_of(refusing, [chat(("user", "w20"))], 9, 1)


def test_a_text_gives_the_same_tokens_in_pieces(monkeypatch):
    text = "\n".join(words(row) for row in torch.randint(13, 96, (9, 20)))
    whole = listed(windows_of(tokenizer(), [text], 16, 99))
    monkeypatch.setattr(windows, "_PIECE", 50)
    assert listed(windows_of(tokenizer(), [text], 16, 99)) == whole


def test_no_window_is_both_calibrated_and_tested_on():
    calibration, tests = split_windows(list(torch.arange(80).view(20, 1, 4)), 4, 4, "text")
    starts = [[int(window[0, 0]) for window in some] for some in (calibration, tests)]
    assert starts == [[8, 28, 48, 68], [0, 20, 40, 60]]
