import dataclasses
from collections import OrderedDict, deque, namedtuple

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefn as sf
from tests.contract.catalogue import STEPS, chains
from tests.contract.laws import through_a_file
from tests.support import assert_same, idle, zeros

Layer = namedtuple("Layer", "weight bias")


@st.composite
def layers(draw):
    rows, columns = draw(st.sampled_from([8, 12])), draw(st.sampled_from([4, 8]))
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]))
    kernel = draw(st.sampled_from([(), (3,), (2, 2)]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    weight = torch.randn(rows, columns, *kernel, generator=generator).to(dtype)
    bias = draw(st.sampled_from([None, torch.ones(rows), torch.arange(3)]))
    return draw(st.sampled_from([Layer(weight, bias), {"weight": weight, "bias": bias}]))


def containers(children):
    some = st.lists(children, min_size=1, max_size=3)
    keyed = st.dictionaries(st.sampled_from(["z", "l10", "l2", "a"]), children, min_size=1)
    return some | some.map(tuple) | some.map(deque) | keyed | keyed.map(OrderedDict)


@given(tx=chains(forward=False), params=st.recursive(layers(), containers, max_leaves=4))
def test_any_tree_keeps_its_structure_and_order(tx, params):
    def outline(tree):
        return repr(optree.tree_map(lambda leaf: (leaf.shape, leaf.dtype), tree))

    params = [params, {"bias": torch.ones(2)}]  # some chains select one
    first, state = outline(params), tx.init(params)
    for _ in range(STEPS):
        updates, state = tx.update(params, state, params, seen={})
        params = sf.apply_updates(params, updates)
    small = sf.finalize(tx, params, state)
    view = tx.view(params, state)
    shipped = sf.dense(through_a_file(small, like=small))
    for tree in (params, view, shipped, sf.oneshot(tx, params)[0]):
        assert outline(tree) == first
    assert_same(optree.tree_leaves(shipped), optree.tree_leaves(view))


def test_a_name_is_a_path_joined_with_dots():
    params = {"blocks": [Layer(torch.ones(2, 2), None)], 7: {"w": torch.ones(2, 2)}}
    assert list(sf.prune("*", 0.5).init(params)["prune"]["mask"]) == ["blocks.0.weight", "7.w"]


def test_gradients_are_matched_by_name_not_position():
    params, tx = {"b": torch.zeros(1), "a": torch.zeros(1)}, sf.sgd(1.0)
    updates, _ = tx.update({"a": torch.ones(1), "b": torch.zeros(1)}, tx.init(params), params)
    assert [(name, u.item()) for name, u in updates.items()] == [("b", 0), ("a", -1)]


def test_a_bare_tensor_a_dataclass_and_a_registered_node_are_trees():
    @dataclasses.dataclass
    class Record:
        w: torch.Tensor
        label: str

    class Box:
        def __init__(self, w):
            self.w = w

    optree.register_pytree_node(
        Box, lambda box: ([box.w], None, ["w"]), lambda _, kids: Box(*kids), namespace="torch"
    )
    tx, w = sf.prune("*", 0.5), torch.randn(4, 4)
    assert zeros(idle(tx, w, tx.init(w))[0]) == 8
    assert zeros(sf.oneshot(tx, Box(w))[0].w) == 8
    record = sf.oneshot(tx, Record(w, "kept"))[0]
    assert (zeros(record.w), record.label) == (8, "kept")


def test_two_leaves_with_one_name_are_refused():
    with pytest.raises(ValueError, match=r"both named 'a\.b'"):
        sf.sgd(0.1).init({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}})
