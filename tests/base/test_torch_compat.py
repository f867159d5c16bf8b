import pytest
import torch
from torch.distributed.tensor import Shard

from sparsefn.base.matmul import by_onednn
from sparsefn.torch_compat import onednn
from sparsefn.torch_compat.distributed import split_among_ranks


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_this_torch_has_onednns_linear_layer():
    assert onednn.HAS_LINEAR


@pytest.mark.parametrize("present", [onednn.HAS_LINEAR, False])
def test_a_product_is_right_with_and_without_onednn(monkeypatch, present):
    monkeypatch.setattr(onednn, "HAS_LINEAR", present)
    left, right, bias = torch.randn(9, 12), torch.randn(12, 10), torch.randn(10)
    torch.testing.assert_close(by_onednn(left, right, bias), left @ right + bias)


def test_uneven_shards_are_not_padded():
    parts = split_among_ranks(Shard(0), torch.arange(5), 4)
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3], [4], []]


def test_a_placement_that_cannot_be_asked_is_refused():
    with pytest.raises(RuntimeError, match="does not say how"):
        split_among_ranks(object(), torch.arange(5), 4)
