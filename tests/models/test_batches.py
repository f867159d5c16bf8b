import datasets
import pytest
import torch

import sparsefn as sf
from sparsefn.models.batches import call_of, calls_of
from tests.architectures import tiny, tokens
from tests.support import INT8, assert_near


@pytest.mark.parametrize("positional", [False, True])
@pytest.mark.parametrize("name", ["bert", "mixtral", "t5"])
def test_padding_enters_no_statistic(name, positional):
    model = tiny(name)[0]
    ids, lengths = tokens(6, 8), torch.tensor([8, 3, 5, 3, 1, 7])
    mask = (torch.arange(8) < lengths[:, None]).long()
    padded = {"input_ids": ids * mask, "attention_mask": mask}
    rows = [{"input_ids": row[None, :length]} for row, length in zip(ids, lengths, strict=True)]
    if name == "t5":
        padded |= {"decoder_input_ids": ids, "decoder_attention_mask": mask.flip(0)}
        for index, row in enumerate(rows):
            row["decoder_input_ids"] = ids[index, None, : lengths[-1 - index]]
    tx = sf.quantize_activations(
        sf.weights(model), INT8, at=("inputs", "attention"), scales=sf.scales.min_max()
    )
    given = tuple(padded.values()) if positional else padded
    # The default would add text that goes on from the rows, in an order that depends on the batches.
    options = {"model": model, "solver": sf.solvers.nearest()}
    assert_near(
        *(sf.oneshot(tx, sf.params(model), batches=b, **options)[1] for b in ([given], rows))
    )


def test_no_batches_are_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="batches is empty"):
        sf.oneshot(sf.prune("weight", 0.5), sf.params(model), model=model, batches=[])


X, CLASSES = torch.ones(4, 6), torch.tensor([0, 1, 1, 0])
MASK = torch.ones(4, 6, dtype=torch.long)


def module_with(forward):
    module = torch.nn.Module()
    module.forward = forward
    return module


@pytest.mark.parametrize(
    ("forward", "batch", "arguments"),
    [
        (lambda x: x, [X, CLASSES], 1),
        (lambda x: x, (X, X, CLASSES), 1),
        (lambda x, other: x, [X, CLASSES], 2),
        (lambda x, labels=None: x, [X, CLASSES], 2),
        (lambda x, lengths=None: x, [X, CLASSES], 2),
        (lambda x, hidden=None: x, (X, X), 2),
        (lambda x, features=False: x, [X, CLASSES], 1),
        (lambda x, mask=None: x, [X, CLASSES], 1),
        (lambda x, mask=None: x, [X, 7 * MASK], 1),
        (lambda x, mask=None: x, [X, MASK], 2),
        (lambda x, mask=None, *others: x, [X, CLASSES], 1),
        (lambda x, mask=None, features=False: x, [X, CLASSES, CLASSES], 1),
        (lambda x, temperature=1.0: x, [X, CLASSES], 1),
        (lambda *inputs: inputs, (X, CLASSES), 2),
        (lambda x, mask=None, token_type_ids=None: x, [X, MASK, CLASSES], 2),
        (lambda x: x, {"x": X, "label": CLASSES}, 1),
        (lambda x, mask=None: x, [{"x": X, "mask": MASK}, CLASSES], 2),
    ],
)
def test_labels_reach_only_an_argument_that_is_meant_for_them(forward, batch, arguments):
    args, kwargs = call_of(module_with(forward), batch)
    assert len(args) + len(kwargs) == arguments


@pytest.mark.parametrize("batch", [(X, CLASSES), [X, X]])
def test_what_could_be_labels_or_an_optional_argument_is_refused(batch):
    with pytest.raises(ValueError, match="optional argument 'condition'"):
        call_of(module_with(lambda x, condition=None: x), batch)


def test_a_loader_with_labels_calibrates_as_its_inputs_do():
    model, x = torch.nn.Linear(6, 2), torch.randn(16, 6)
    loader = torch.utils.data.DataLoader(list(zip(x, range(16), strict=True)), 8)
    tx, params = sf.prune("weight", 0.5), sf.params(model)
    assert_near(*(sf.oneshot(tx, params, model=model, batches=b) for b in (loader, x.split(8))))


@pytest.mark.parametrize("additive", [False, True])
def test_padding_under_a_key_padding_mask_enters_no_statistic(additive):
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    x, lengths = torch.randn(3, 5, 8), torch.tensor([5, 2, 3])
    mask = torch.arange(5) >= lengths[:, None]
    x[mask] = 100.0
    mask = torch.zeros(3, 5).masked_fill(mask, -torch.inf) if additive else mask
    tx = sf.quantize_activations(sf.weights(model), INT8, scales=sf.scales.min_max())
    padded = [{"src": x, "src_key_padding_mask": mask}]
    rows = [row[None, :length] for row, length in zip(x, lengths, strict=True)]
    assert_near(
        *(sf.oneshot(tx, sf.params(model), model=model, batches=b)[1] for b in (padded, rows))
    )


def test_padded_rows_are_grouped_alike_in_any_order_of_batches():
    model = tiny("bert")[0]
    mask = (torch.arange(6) < torch.tensor([[6], [3], [3]])).long()
    batches = [{"input_ids": ids, "attention_mask": mask} for ids in tokens(9, 6).split(3)]
    torch.testing.assert_close(calls_of(model, batches), calls_of(model, batches[::-1]))


@pytest.mark.parametrize("kind", ["lists", "tensors", "streamed", "with an axis"])
def test_the_rows_of_a_data_set_are_samples_of_any_length(kind):
    model, texts = tiny("llama")[0], [tokens(1, length)[0].tolist() for length in (5, 3, 5, 7)]
    rows = [
        {"input_ids": [ids] if kind == "with an axis" else ids, "text": "words", "label": 1}
        for ids in [*texts, []]
    ]
    data = datasets.Dataset.from_list(rows)
    data = data.with_format("torch") if kind == "tensors" else data
    calls = calls_of(model, data.to_iterable_dataset() if kind == "streamed" else data)
    assert [list(kwargs) for _, kwargs in calls] == [["input_ids"]] * 3
    assert sorted(row for _, call in calls for row in call["input_ids"].tolist()) == sorted(texts)


def test_a_padded_data_set_calibrates_as_its_real_tokens_do():
    model, ids, lengths = tiny("llama")[0], tokens(3, 8), [8, 3, 5]
    masks = [[1] * length + [0] * (8 - length) for length in lengths]
    data = datasets.Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": masks})
    rows = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    tx = sf.quantize_activations(sf.weights(model), INT8, scales=sf.scales.min_max())
    assert_near(
        *(sf.oneshot(tx, sf.params(model), model=model, batches=b)[1] for b in (data, rows))
    )


def test_a_data_set_that_the_model_cannot_take_is_refused():
    model, data = tiny("llama")[0], datasets.Dataset.from_dict({"text": ["words"]})
    with pytest.raises(ValueError, match=r"columns 'text'.*Tokenize"):
        calls_of(model, data)
    with pytest.raises(ValueError, match="'input_ids' of the data set is no array"):
        calls_of(model, data.rename_column("text", "input_ids"))
    with pytest.raises(ValueError, match="splits 'train'"):
        calls_of(model, datasets.DatasetDict(train=data))
