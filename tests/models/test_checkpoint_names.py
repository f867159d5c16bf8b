import pytest
import torch

from sparsefn.models.checkpoint_names import converted
from sparsefn.storage.shards import Checkpoint
from tests.families import tiny


def published(family, folder):
    model = tiny(family)
    model.save_pretrained(folder)
    return model, Checkpoint(folder)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox", "llava", "qwen2_5_vl"])
def test_published_names_give_the_models_own_tensors(family, tmp_path):
    (model, files), reads = published(family, tmp_path), []
    found = converted(model, files.shapes, lambda key: reads.append(key) or files[key])
    assert set(files) != set(model.state_dict())
    assert not reads
    for name, leaf in model.state_dict().items():
        assert found[name].shape == leaf.shape
        assert torch.equal(found[name].read(), leaf)
    assert sorted(reads) == sorted(files)


def test_a_missing_expert_is_named(tmp_path):
    model, files = published("mixtral", tmp_path)
    shapes = {key: shape for key, shape in files.shapes.items() if "experts.2.w1" not in key}
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj' do not fit together"):
        converted(model, shapes, files.__getitem__)
