import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsefn as sf
from tests import architectures
from tests.support import (
    INT4,
    INT8,
    MODEL,
    WEIGHTS,
    assert_near,
    assert_same,
    batch,
    mlp,
    train,
    zeros,
)

UINT8 = sf.formats.integer(8, symmetric=False)
PRUNE = sf.prune(WEIGHTS, 0.75, start=1, end=5, every=2)
# By name: the links before the optimizer, and those after it.
CHAINS = {
    "prune": ([], [PRUNE]),
    "two pruners": ([], [sf.keep_zeros(WEIGHTS, 0.05), PRUNE]),
    "movement": (
        [sf.clip_by_global_norm(0.1)],
        [sf.prune(WEIGHTS, 0.5, end=4, score=sf.scores.movement())],
    ),
    "rigl": ([], [sf.rigl(WEIGHTS, 0.5, end=5, every=2)]),
    "hidden": ([], [sf.straight_through(WEIGHTS, 0.5, end=4)]),
    "obs": ([], [sf.prune(WEIGHTS, 0.5, start=3, score=sf.scores.obs(4))]),
    "edits": (
        [],
        [sf.freeze("fc1.*", 1, 3), sf.keep_zeros(WEIGHTS, 0.1, start=2, end=4), sf.average(0.5)],
    ),
    "quantize": ([], [PRUNE, sf.quantize(WEIGHTS, INT4, activations=UINT8, start=2, freeze=4)]),
    "learned": ([], [sf.quantize(WEIGHTS, INT4, activations=INT8, scales=sf.scales.learned())]),
    "lora": ([], [PRUNE, sf.lora(WEIGHTS, 2), sf.quantize(WEIGHTS, INT8)]),
    "lasso": ([], [sf.group_lasso(WEIGHTS, 0.01)]),
    "activations": ([], [sf.activation_penalty("fc2.weight", 0.01)]),
}


def loss_of(model, index=0, rows=slice(None)):
    x, y = batch(index)
    return (model(x[rows]) - y[rows]).square().mean()


def attached(name, make=lambda p: torch.optim.AdamW(p, 0.01)):
    model = mlp()
    optimizer = make(model.parameters())
    return (
        model,
        optimizer,
        sf.attach(sf.chain(*CHAINS[name][0], *CHAINS[name][1]), model, optimizer),
    )


def loop(model, optimizer, handle, steps, explicit=True):
    for index in steps:
        optimizer.zero_grad()
        loss = loss_of(model, index)
        (handle.loss(loss) if explicit else loss).backward()
        optimizer.step()


def pure(name, steps=7, optimizer=None):
    tx = sf.chain(*CHAINS[name][0], optimizer or sf.adamw(0.01), *CHAINS[name][1])
    params, state = train(tx, steps)
    return params, sf.dense(sf.finalize(tx, params, state))


@pytest.mark.parametrize("name", CHAINS)
def test_it_equals_the_pure_step(name):
    model, optimizer, handle = attached(name)
    loop(model, optimizer, handle, range(7), explicit=name != "lasso")
    assert_near((sf.params(model), sf.dense(handle.finalize())), pure(name))


@pytest.mark.parametrize("name", CHAINS)
def test_it_resumes_bit_for_bit(name):
    whole, first, second = attached(name), attached(name), attached(name)
    loop(*whole, range(7))
    loop(*first, range(3))
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    file.seek(0)
    for part, saved in zip(second, torch.load(file), strict=True):
        part.load_state_dict(saved)
    loop(*second, range(3, 7))
    assert_same(sf.dense(second[2].finalize()), sf.dense(whole[2].finalize()))


@pytest.mark.parametrize("name", ["movement", "quantize", "learned", "lasso", "activations"])
def test_accumulation(name):
    model, optimizer, handle = attached(name)
    for index in range(7):
        model.zero_grad()
        for rows in (slice(6), slice(6, 12)):
            (handle.loss(loss_of(model, index, rows)) / 2).backward()
        optimizer.step()
    assert_near(sf.params(model), pure(name)[0], 1e-3 if name == "learned" else 1e-5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["prune", "movement", "lasso", "lora"])
def test_a_step_that_the_scaler_skips_does_not_count(name, fused):
    model, optimizer, handle = attached(name, lambda p: torch.optim.AdamW(p, 0.01, fused=fused))
    scaler = torch.amp.GradScaler("cpu")
    for index, factor in [(0, 1), (1, 1), (9, torch.inf), *((i, 1) for i in range(2, 7))]:
        model.zero_grad()
        scaler.scale(loss_of(model, index) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_near(sf.dense(handle.finalize()), pure(name)[1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["quantize", "learned", "lora"])
def test_gradient_checkpointing(name, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            x = checkpoint(self.fc1, x.clone().requires_grad_(), use_reentrant=reentrant)
            return checkpoint(self.fc2, self.act(x), use_reentrant=reentrant)

    model = mlp()
    model.__class__ = Recomputed
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    handle = sf.attach(sf.chain(*CHAINS[name][1]), model, optimizer)
    loop(model, optimizer, handle, range(7))
    assert_near(sf.dense(handle.finalize()), pure(name)[1])


@pytest.mark.parametrize("kind", ["RMSprop", "Adagrad", "LBFGS", "Adafactor"])
def test_any_optimizer_and_closures(kind):
    model, optimizer, _ = attached("movement", lambda p: getattr(torch.optim, kind)(p, 0.01))

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    assert zeros(model.fc1.weight) == 64


@pytest.mark.parametrize("name", ["prune", "quantize", "lora"])
def test_copies_stand_alone_and_detaching_leaves_no_trace(name):
    model, optimizer, handle = attached(name)
    loop(model, optimizer, handle, range(6))
    x, twin = batch()[0], copy.deepcopy(model)
    before = model(x)
    assert list(model.state_dict()) == list(MODEL.state_dict())
    assert_same(
        sf.apply(lambda p: torch.func.functional_call(MODEL, p, (x,)), handle.finalize())(), before
    )
    loop(model, optimizer, handle, range(2))
    assert_same(twin(x), before)
    handle.detach()
    fresh = torch.optim.AdamW(MODEL.parameters())
    for ours, theirs in zip((*model.modules(), optimizer), (*MODEL.modules(), fresh), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        assert not any(value for key, value in vars(ours).items() if key.endswith("hooks"))
    assert len(optimizer.param_groups[0]["params"]) == 4
    torch.save(model, io.BytesIO())


def test_an_interrupted_forward_pass_puts_the_weights_back():
    model, _, _ = attached("quantize")
    model.act.forward = lambda x: (_ for _ in ()).throw(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        loss_of(model)
    assert all(type(leaf) is nn.Parameter for leaf in model.parameters())
    assert not torch.overrides._get_current_function_mode_stack()


def test_it_goes_on_from_one_shot():
    model, tx = mlp(), sf.prune(WEIGHTS, 0.5, end=100)
    params, state = sf.oneshot(tx, sf.params(model))
    sf.load_into(model, params)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop(model, optimizer, sf.attach(tx, model, optimizer, state=state), range(2))
    assert_same(model.fc1.weight == 0, params["fc1.weight"] == 0)


def test_distillation_is_the_formula():
    model, teacher = mlp(), nn.Linear(8, 4)
    tx, (x, _) = sf.distill(model, teacher, 0.25, temperature=3), batch()
    divergence = nn.functional.kl_div(
        (model(x) / 3).log_softmax(1), (teacher(x) / 3).softmax(1), reduction="batchmean"
    )
    expected = 0.75 * loss_of(model) + 0.25 * 9 * divergence

    def loss_fn(params):
        return loss_of(lambda x: torch.func.functional_call(model, params, (x,)))

    params = sf.params(model)
    assert_near(tx.wrap(loss_fn, tx.init(params))(params)[0], expected)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sf.attach(tx, model, optimizer) as handle:
        assert_near(handle.loss(loss_of(model)), expected)
        optimizer.step()
        loss_of(model).backward()
        with pytest.raises(ValueError, match=r"loss = handle\.loss\(loss\)"):
            optimizer.step()
    assert not model._forward_hooks


def test_a_loss_in_the_output_needs_no_line():
    model, make_batch, _ = architectures.tiny("llama")
    teacher, given = copy.deepcopy(model), make_batch()
    nn.init.normal_(teacher.model.layers[1].mlp.up_proj.weight)
    plain = model(**given, labels=given["input_ids"]).loss
    tx = sf.distill(model, teacher, 0.0, gain=2.0, layers="model.layers.1")
    theirs, ours = (m.model.layers[1] for m in (teacher, model))
    kept = []
    with (
        theirs.register_forward_hook(lambda *a: kept.append(a[2])),
        ours.register_forward_hook(lambda *a: kept.append(a[2])),
    ):
        teacher(**given), model(**given)
    handle = sf.attach(tx, model, torch.optim.SGD(model.parameters(), 0.1))
    loss = model(**given, labels=given["input_ids"]).loss
    assert_near(loss, plain + 2 * (kept[0] - kept[1]).square().mean() / kept[0].square().mean())
    assert handle.loss(loss) is loss


def test_skipped_layers_train_and_ship():
    model, make_batch, forward = architectures.tiny("bert")
    tx, given = sf.skip_layers(model, "bert.encoder.layer.0", start=1), make_batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    whole, dropped = (
        model(**given).logits,
        sf.drop_layers(model, "bert.encoder.layer.0")(**given).logits,
    )
    with sf.attach(tx, model, optimizer) as handle:
        assert_same(model(**given).logits, whole)
        optimizer.step()
        assert_same(model(**given).logits, dropped)
    assert_same(tx.apply(forward, handle.state)(sf.params(model), given), dropped)
    assert_same(model(**given).logits, whole)
    smaller, small = sf.drop_skipped(model, handle.finalize())
    sf.load_into(smaller, small)
    assert smaller.config.num_hidden_layers == 1
    assert_same(smaller(**given).logits, dropped)


RATES = """
learning_rate: {join: {schedules: [null, {linear: {start: 1, end: 0, steps: 4}}], boundaries: [1]}}
chain: []
"""


def test_a_recipe_sets_the_rate_and_hands_it_back():
    model, seen = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    with sf.attach(sf.recipes.load(RATES).build(model), model, optimizer):
        for _ in range(4):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
    assert (seen, optimizer.param_groups[0]["lr"]) == ([0.3, 1, 0.75, 0.5], 0.3)


@pytest.mark.parametrize("when", ["before", "after", "by hand"])
def test_a_rate_that_both_schedule_is_refused(when):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)

    def run():
        if when == "before":
            torch.optim.lr_scheduler.StepLR(optimizer, 100)
        sf.attach(sf.recipes.load(RATES).build(model), model, optimizer)
        if when == "after":
            torch.optim.lr_scheduler.StepLR(optimizer, 100)
        optimizer.param_groups[0]["lr"] /= 1 + (when == "by hand")
        optimizer.step()

    with pytest.raises(ValueError, match="scheduled twice"):
        run()


def test_mistakes_are_named():
    model, optimizer, handle = attached("prune")
    with pytest.raises(ValueError, match="attached already"):
        sf.attach(PRUNE, model, optimizer)
    with pytest.raises(ValueError, match="another model or chain"):
        handle.load_state_dict(attached("lora")[2].state_dict())
    handle.detach()
    with pytest.raises(ValueError, match="adamw is the training loop's job"):
        sf.attach(sf.chain(sf.adamw(0.1), PRUNE), model, optimizer)
    with pytest.raises(ValueError, match="none of this model's"):
        sf.attach(PRUNE, mlp(), optimizer)


def test_evaluating_with_gradients_leaves_the_ranges_alone():
    def run(evaluates):
        model, optimizer, handle = attached("quantize")
        for index in range(4):
            if evaluates:
                model.eval()(100 * batch()[0])
            loop(model.train(), optimizer, handle, [index])
        return handle.state

    assert_same(run(True), run(False))


def distilling(model, teacher):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return optimizer, sf.attach(sf.distill(model, teacher), model, optimizer)


def test_distillation_is_the_mean_over_the_passes_of_one_loss():
    model, teacher, (a, b) = mlp(), nn.Linear(8, 4), (batch(0)[0], batch(1)[0])
    terms = [sf.losses.distillation(model(x), teacher(x)) for x in (a, b)]
    _, handle = distilling(model, teacher)
    assert_near(handle.loss(0 * (model(a) + model(b)).sum()), sum(terms) / 4)
    twin = copy.deepcopy(model)
    torch.save(twin, io.BytesIO())
    assert_same(twin(a), model(a))


def test_a_loss_gets_the_terms_once_whether_or_not_it_is_the_outputs_own():
    model, teacher, ids = (
        architectures.tiny("llama")[0],
        architectures.tiny("llama")[0],
        architectures.tokens(2),
    )
    nn.init.normal_(teacher.lm_head.weight)
    optimizer, handle = distilling(model, teacher)
    term = sf.losses.distillation(model(ids).logits, teacher(ids).logits)
    handle.loss(term)
    assert_near(handle.loss(0 * model(ids, labels=ids).logits.sum()), term / 2)
    loss = model(ids, labels=ids).loss / 4
    assert handle.loss(loss) is loss
    loss.backward()
    optimizer.step()
    model(ids, labels=ids).logits.sum().backward()
    with pytest.raises(ValueError, match="went without"):
        optimizer.step()


def test_an_encoder_decoder_does_not_diverge_from_itself():
    model, ids = architectures.tiny("t5")[0].eval(), architectures.tokens(2)
    model.config.decoder_start_token_id = 0
    own = model(ids, labels=ids).loss
    distilling(model, model)
    assert_near(model(ids, labels=ids).loss, own / 2)


def test_a_group_that_is_added_later_follows_the_recipe():
    model = mlp()
    optimizer = torch.optim.SGD(model.fc2.parameters(), 0.1)
    tx = sf.recipes.load("{learning_rate: 0.01, chain: []}").build(model)
    handle = sf.attach(tx, model, optimizer)
    optimizer.add_param_group({"params": model.fc1.parameters()})
    before = model.fc1.bias.detach().clone()
    loop(model, optimizer, handle, [0])
    assert_near(model.fc1.bias, before - 0.01 * model.fc1.bias.grad, 1e-7)
