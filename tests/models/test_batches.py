import pytest
import torch

import sparsefn as sf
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
    assert_near(
        *(sf.oneshot(tx, sf.params(model), model=model, batches=b)[1] for b in ([given], rows))
    )


def test_no_batches_are_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="batches is empty"):
        sf.oneshot(sf.prune("weight", 0.5), sf.params(model), model=model, batches=[])
