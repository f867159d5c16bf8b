import pytest
from torch import nn

from sparsefn.models.module_names import select_modules

MODEL = nn.ModuleDict({"stem": nn.ReLU(), "blocks": nn.ModuleList([nn.Sequential(nn.ReLU())])})


def test_modules_come_in_the_models_order():
    assert select_modules(MODEL, ["re:blocks\\.", "stem"]) == ["stem", "blocks.0", "blocks.0.0"]
    assert select_modules(MODEL, "blocks.*", outermost=True) == ["blocks.0"]


def test_a_pattern_that_matches_nothing_is_refused_with_near_names():
    with pytest.raises(ValueError, match=r"'block\.0' matches no submodule.*'blocks\.0'"):
        select_modules(MODEL, ["stem", "block.0"])
