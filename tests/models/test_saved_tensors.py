import weakref

import torch

from sparsefn.models.saved_tensors import reloading


def test_a_backward_pass_loads_the_weights_again_and_keeps_none():
    weight, x, loaded = torch.randn(8, 6), torch.randn(3, 4, requires_grad=True), []

    def read(name):
        leaf = weight.clone()
        loaded.append(weakref.ref(leaf.untyped_storage()))
        return leaf

    load, saving = reloading(read, spills=False)
    with saving:
        out = (x @ load("w")[2:, 1:5].T).tanh().sum()
    assert [storage() for storage in loaded] == [None]
    wanted = torch.autograd.grad((x @ weight[2:, 1:5].T).tanh().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(out, x), wanted)
