import math

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.support import assert_near, assert_same, batch, mlp, zeros

EPOCH = 4


def tagged(*modifiers, head=""):
    lines = (
        f"  - !{name}Modifier {{{settings}}}"
        for name, _, settings in (m.partition(" ") for m in modifiers)
    )
    return f"{head}\nmodifiers:\n" + "\n".join(lines)


def run(text, epochs, watch, model=None, teacher=None, **overrides):
    """What `watch(model, optimizer)` gives before each update of an ordinary loop, and after the last."""
    model, seen = model or mlp(), []
    optimizer = torch.optim.SGD(
        [{"params": layer.parameters()} for layer in (model.fc1, model.fc2)], 0.1
    )
    handle = sf.attach(
        sf.recipes.load(text, **overrides).build(model, EPOCH, teacher=teacher), model, optimizer
    )
    for index in range(round(epochs * EPOCH)):
        seen.append(watch(model, optimizer))
        x, y = batch(index)
        optimizer.zero_grad()
        handle.loss((model(x) - y).square().mean()).backward()
        optimizer.step()
    return [*seen, watch(model, optimizer)], handle


def first_zeros(model, _):
    return zeros(model.fc1.weight)


def rates(_, optimizer):
    return optimizer.param_groups[0]["lr"]


GRADUAL = "params: [fc1.weight], init_sparsity: 0.25, final_sparsity: 0.75, start_epoch: 1, end_epoch: 3, update_frequency: 0.5"
RAMPS = {
    "linear": lambda t: t,
    "cubic": lambda t: 1 - (1 - t) ** 3,
    "inverse_cubic": lambda t: 1 - (1 - t) ** (1 / 3),
}


@pytest.mark.parametrize("ramp", RAMPS)
@pytest.mark.parametrize(
    "name",
    [
        "GMPruning",
        "GradualKS",
        "MagnitudePruning",
        "MovementPruning",
        "OBSPruning",
        "MFACPruning",
        "GlobalMagnitudePruning",
    ],
)
def test_gradual_pruning_follows_the_formula(name, ramp):
    seen, _ = run(
        tagged(f"{name} {GRADUAL}, inter_func: {ramp}, log_types: __ALL__"), 3.5, first_zeros
    )
    levels = [0.25 + 0.5 * RAMPS[ramp](min(1, (step // 2 * 2 - 4) / 8)) for step in range(4, 15)]
    assert seen == [0] * 4 + [round(128 * level) for level in levels]


@pytest.mark.parametrize(
    ("mask_type", "unit"),
    [
        ("[2, 4]", (2, 4)),
        ("block4", (1, 4)),
        ("filter", (1, 8)),
        ("channel", (16, 1)),
        ("[4, 1]", (4, 1)),
    ],
)
def test_mask_types(mask_type, unit):
    _, handle = run(tagged(f"GMPruning {GRADUAL}, mask_type: {mask_type}"), 3, first_zeros)
    assert (
        sf.analysis.zeros(handle.finalize(), "fc1.weight", block=unit)["fc1.weight"]["empty_blocks"]
        == 0.75
    )


def test_a_short_block_is_ranked_by_its_own_mean():
    weight = torch.tensor([[1.0, 1, 1, 1, 1.5, 1.5], [2, 2, 2, 2, 0.5, 0.5]])
    found = sf.oneshot(
        sf.prune("w", 0.5, pattern=sf.patterns.block(1, 4, pad=True)), {"w": weight}
    )[0]["w"]
    assert found.tolist() == [[0, 0, 0, 0, 1.5, 1.5], [2, 2, 2, 2, 0, 0]]


def test_n_of_m_keeps_n_in_sparseml_and_prunes_n_in_neural_compressor():
    ours = tagged(f"GMPruning {GRADUAL}, mask_type: 1:4")
    theirs = "{target_sparsity: 0.25, pruning_type: magnitude, pattern: 1:4}"
    assert (run(ours, 3, first_zeros)[0][-1], run(theirs, 1, first_zeros)[0][-1]) == (96, 32)


def test_variables_overrides_and_sparsities_by_name():
    settings = "init_sparsity: 0, final_sparsity: {0.5: [fc1.weight], 0.25: ['re:.*weight']}, start_epoch: 0"
    text = tagged(
        f"GMPruning {settings}, end_epoch: eval(half * 2), update_frequency: -1",
        head="n: 4\nhalf: eval(n / 2)",
    )
    both = lambda model, _: (zeros(model.fc1.weight), zeros(model.fc2.weight))  # noqa: E731
    assert run(text, 1, both, n=1)[0][-1] == (64, 16) != run(text, 1, both)[0][-1]
    assert run(text, 1, both, end_epoch=1)[0][-1] == (64, 16)


def test_masks_are_released_after_their_end():
    assert run(tagged(f"GMPruning {GRADUAL}, leave_enabled: False"), 3.25, first_zeros)[0][-2:] == [
        96,
        0,
    ]
    model = mlp()
    model.fc1.weight.data[0] = 0
    assert run(
        tagged("ConstantKS params: __ALL_PRUNABLE__, end_epoch: 0.5"), 1, first_zeros, model
    )[0] == [8, 8, 8, 0, 0]


def test_acdc_starts_dense_and_ends_sparse():
    text = tagged(
        "ACDCPruning compression_sparsity: 0.5, start_epoch: 0, end_epoch: 5, update_frequency: 1, params: [fc1.weight]"
    )
    assert run(text, 5, first_zeros)[0][2::4] == [0, 64, 0, 64, 64]


def test_structured_groups_share_a_mask():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    text = tagged(
        f"StructuredPruning {GRADUAL.replace('[fc1.weight]', '__ALL_PRUNABLE__')}, param_groups: [[0.weight, 1.weight]]"
    )
    params, _ = sf.oneshot(sf.recipes.load(text).build(model, EPOCH), sf.params(model))
    assert_same(params["0.weight"] == 0, params["1.weight"] == 0)
    assert (params["0.weight"] == 0).all(1).sum() == 6


SCHEDULERS = {
    "StepLR, lr_kwargs: {step_size: 0.5, gamma: 0.5}": ("StepLR", 2, 0.5),
    "MultiStepLR, lr_kwargs: {milestones: [1.5, 2.5], gamma: 0.1}": ("MultiStepLR", [2, 6], 0.1),
    "ExponentialLR, lr_kwargs: {gamma: 0.9}": ("StepLR", 4, 0.9),
    "CosineAnnealingWarmRestarts, lr_kwargs: {lr_min: 1e-3, cycle_epochs: 1.5}": (
        "CosineAnnealingWarmRestarts",
        6,
        1,
        1e-3,
    ),
}


@pytest.mark.parametrize("given", SCHEDULERS)
def test_learning_rate_classes_equal_torch(given):
    seen, _ = run(tagged(f"LearningRate lr_class: {given}, init_lr: 0.2, start_epoch: 1"), 3, rates)
    optimizer, expected = torch.optim.SGD(mlp().parameters(), 0.2), []
    scheduler = getattr(torch.optim.lr_scheduler, SCHEDULERS[given][0])(
        optimizer, *SCHEDULERS[given][1:]
    )
    for _ in range(9):
        expected.append(rates(None, optimizer))
        optimizer.step(), scheduler.step()
    assert seen == pytest.approx([0.1] * 4 + expected)


def test_learning_rate_functions_groups_and_decay():
    function = "LearningRateFunction init_lr: 0.3, final_lr: 0, lr_func: "
    text = tagged(
        f"{function}cosine, start_epoch: 0, end_epoch: 1",
        f"{function}cyclic_linear, start_epoch: 1, end_epoch: 3, cycle_epochs: 1",
        "SetLearningRate learning_rate: 0.05, start_epoch: 2, param_groups: [1]",
        "SetWeightDecay weight_decay: 1e-2, start_epoch: 0.5",
    )
    seen, _ = run(
        text,
        2.75,
        lambda _, o: [*(g["lr"] for g in o.param_groups), o.param_groups[0]["weight_decay"]],
    )
    first = [0.15 * (1 + math.cos(math.pi * step / 4)) for step in range(4)] + [
        0.3,
        0.2,
        0.1,
        0,
    ] * 2
    assert_near(
        torch.tensor(seen).T, torch.tensor([first, first[:8] + [0.05] * 4, [0, 0] + [0.01] * 10])
    )


def test_parameters_are_frozen_and_set():
    text = tagged(
        "TrainableParams params: __ALL__, trainable: False, end_epoch: 1",
        "TrainableParams params: [fc1.weight], trainable: True, start_epoch: 0.5",
        "SetParam params: [fc2.bias], val: [1, 2, 3, 4], start_epoch: 1",
        "GradualParam params: [fc1.bias], init_val: 0, final_val: 1, start_epoch: 1, end_epoch: 2, update_frequency: -1",
    )
    seen, _ = run(text, 2, lambda model, _: sf.params(model))
    moved = [[n for n in seen[0] if not torch.equal(seen[at][n], seen[0][n])] for at in (2, 4)]
    assert moved == [[], ["fc1.weight"]]
    assert seen[5]["fc2.bias"].tolist() == [1, 2, 3, 4]
    assert [float(params["fc1.bias"][0]) for params in seen[5:]] == [0.25, 0.5, 0.75, 1]


def test_distillation_and_activation_penalties_reach_the_loss():
    model, teacher, (x, _) = mlp(), nn.Linear(8, 4), batch()
    text = tagged(
        "Distillation hardness: 0.25, temperature: 3",
        "ASReg layers: [fc2], alpha: 0.5, reg_func: l2",
    )
    _, handle = run(text, 0, rates, model, teacher)
    out, hidden = model(x), mlp()[:2](x)
    expected = (
        0.75
        + 0.25 * sf.losses.distillation(out, teacher(x), 3)
        + 0.5 * hidden.square().sum() / len(x)
    )
    assert_near(handle.loss(torch.tensor(1.0)), expected)
    assert "distill" not in sf.recipes.load(text).build(model, 1, teacher=False).links
    with pytest.raises(ValueError, match="teacher=False"):
        sf.recipes.load(text).build(model, 1)


def one_shot(text, name):
    model, make_batch, _ = architectures.tiny(name)
    recipe = sf.recipes.load(text)
    tx = recipe.build(model, 1)
    result = sf.oneshot(
        tx, sf.params(model), model=model, batches=[make_batch(16)], solver=recipe.solver
    )
    return recipe, sf.finalize(tx, *result)


def test_quantization_schemes_and_skipped_layers():
    overrides = "{Embedding: {weights: {num_bits: 4, symmetric: False}}, ReLU: {weights: null}}"
    text = tagged(
        f"Quantization ignore: [classifier], scheme_overrides: {overrides}",
        "LayerPruning layers: [bert.encoder.layer.1]",
    )
    _, small = one_shot(text, "bert")
    assert small["bert.embeddings.word_embeddings.weight"].format.name == "uint4_blockallxall"
    assert small["bert.pooler.dense.weight"].activations["input"].format.name == "uint8"
    assert isinstance(small["classifier.weight"], torch.Tensor)
    assert small["bert.encoder.layer.1.output.dense.weight"].shape == (0,)
    _, small = one_shot(
        tagged("Quantization submodules: [bert.pooler], weight_bits: 4, activation_bits: 6"), "bert"
    )
    assert [
        (x.format.bits, x.activations["input"].format.bits)
        for x in small.values()
        if isinstance(x, sf.Compressed)
    ] == [(4, 6)]


@pytest.mark.parametrize(
    ("modifiers", "solver", "format", "sparsity"),
    [
        ("SparseGPTModifier: {sparsity: 0.5, mask_structure: '2:4'}", "sparsegpt", None, 0.5),
        (
            r"WandaPruningModifier: {sparsity: 0.25, targets: ['re:model.layers.\d+$']}",
            "wanda",
            None,
            0.25,
        ),
        ("GPTQModifier: {scheme: W4A16, ignore: [lm_head]}", "gptq", "int4_group128", 0),
        (
            "SmoothQuantModifier: {}, GPTQModifier: {scheme: W8A8, ignore: [lm_head]}",
            "smoothquant, gptq",
            "int8",
            0,
        ),
        ("QuantizationModifier: {scheme: FP8_DYNAMIC, ignore: [lm_head]}", "nearest", "e4m3", 0),
        (
            "AWQModifier: {ignore: [lm_head], config_groups: {a: {weights: {num_bits: 3, symmetric: false, group_size: 8}}}}",
            "awq, nearest",
            "uint3_group8",
            0,
        ),
    ],
)
def test_untagged_modifiers(modifiers, solver, format, sparsity):
    recipe, small = one_shot(f"a_stage: {{some_modifiers: {{{modifiers}}}}}", "llama")
    leaf = small["model.layers.1.mlp.up_proj.weight"]
    found = (
        recipe.solver.name,
        leaf.format and leaf.format.name,
        0 if leaf.mask is None else 1 - leaf.mask.float().mean(),
    )
    assert found == (solver, format, sparsity)
    assert isinstance(small["lm_head.weight"], torch.Tensor)


def test_variables_may_be_left_to_the_caller():
    settings = "targets: [fc1], init_sparsity: 0, final_sparsity: 0.5, start: 0, end: eval(last)"
    text = f"a_stage: {{pruning_modifiers: {{MagnitudePruningModifier: {{{settings}}}}}}}"
    with pytest.raises(ValueError, match="pass last="):
        sf.recipes.load(text).build(mlp(), 1)
    assert run(text, 1, first_zeros, last=1)[0][-1] == 64


def neural_compressor(section, shared, *pruners):
    listed = ", ".join(f"!Pruner {{{pruner}}}" for pruner in pruners)
    return f"model: {{name: a}}\npruning: {{approach: {{{section}: {{{shared}, pruners: [{listed}]}}}}}}"


DECAYS = {
    "exp": lambda t: 1 - 0.25**t,
    "cos": lambda t: 0.75 * (1 - math.cos(math.pi * t / 2)),
    "cube": lambda t: 0.75 * t**3,
    "linear": lambda t: 0.75 * t,
}


@pytest.mark.parametrize("decay", DECAYS)
def test_neural_compressor_by_step(decay):
    shared = "start_step: 0, end_step: 0, target_sparsity: 0.5, excluded_names: [c2]"
    text = neural_compressor(
        "weight_compression_pytorch", shared, f"target_sparsity: 0.75, sparsity_decay_type: {decay}"
    )
    seen, handle = run(text, 1, first_zeros, end_step=4)
    assert seen == [4 * round(32 * DECAYS[decay](step / 4)) for step in range(5)]
    assert sf.analysis.layers(handle.model).summary["empty_blocks_of_pruned_layers"] == 0.75


def test_neural_compressor_by_epoch():
    pruner = "prune_type: group_lasso, names: [fc1.weight], parameters: {alpha: 0.01, pattern: tile_pattern_1x2}"
    text = neural_compressor(
        "weight_compression", "target_sparsity: 0.75, start_epoch: 0, end_epoch: 2", pruner
    )
    seen, handle = run(text, 2.25, first_zeros)
    assert seen[1::4] == [32, 64, 96]
    assert "group_lasso" in handle.tx.links


def test_neural_compressor_prunes_coupled_neurons():
    given = "prune_type: gradient_sensitivity, parameters: {target: 5, importance_inputs: [a], transpose"
    pruners = (
        f"{given}: False}}, names: [0.fc1.weight, 0.fc1.bias]",
        f"{given}: True}}, names: [0.fc2.weight]",
    )
    model = nn.Sequential(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sf.attach(
        sf.recipes.load(neural_compressor("weight_compression", "end_epoch: 1", *pruners)).build(
            model, 1
        ),
        model,
        optimizer,
    )
    model(batch()[0]).square().sum().backward()
    optimizer.step()
    assert_same(model[0].fc1.bias != 0, model[0].fc2.weight.any(0))
    assert model[0].fc1.weight.any(1).sum() == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            tagged("GMPrunning a: 1"),
            "line 3: 'GMPrunningModifier' is no modifier.*'GMPruningModifier'",
        ),
        (tagged(f"GMPruning {GRADUAL}, mask_typ: a"), "line 3: 'mask_typ'.*'mask_type'"),
        (tagged(f"GMPruning {GRADUAL}, mask_type: blok"), "line 3.*'block'"),
        (tagged("GMPruning params: [a]"), "needs the setting 'final_sparsity'"),
        (tagged("EpochRange end_epoch: eval(epoch)", head="epochs: 1"), "line 3.*'epochs'"),
        (tagged(f"GMPruning {GRADUAL}").replace("modifiers", "pruners"), "modifiers"),
        ("a: {b_modifiers: {SparseGTPModifier: {}}}", "'SparseGPTModifier'"),
        (
            neural_compressor("weight_compression", "end_epoch: 1", "prune_typ: a"),
            "line 2.*'prune_type'",
        ),
    ],
)
def test_mistakes_are_refused_with_their_line(text, message):
    with pytest.raises(ValueError, match=message):
        sf.recipes.load(text)


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"line 3: 'fc1\.weigth'.*'fc1\.weight'"):
        sf.recipes.load(tagged(f"GMPruning {GRADUAL}".replace("weight", "weigth"))).build(mlp(), 1)


def test_an_override_reaches_the_aliases_of_its_variable():
    text = tagged("EpochRange end_epoch: *epochs", head="num_epochs: &epochs 90")
    assert sf.recipes.load(text, num_epochs=200).steps(1) == 200


def test_a_run_lasts_until_its_last_modifier_ends():
    text = tagged("EpochRange start_epoch: 0, end_epoch: 2", f"GMPruning {GRADUAL}")
    assert sf.recipes.load(text).steps(1) == 3


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        (
            "config_groups: {a: {targets: [Linear], weights: {num_bits: 4}}, b: {targets: ['re:.*2'], weights: {num_bits: 8}}}",
            4,
            8,
        ),
        ("targets: ['re:.*1'], scheme: {weights: {num_bits: 4}}", 4, None),
        ("scheme: W3A16, ignore: [fc1]", None, 3),
        (
            "quantize: {QuantizationModifier: {ignore: [fc2], config_groups: {a: {weights: {num_bits: 5}}}}}",
            5,
            None,
        ),
    ],
)
def test_each_layer_gets_the_scheme_that_is_meant_for_it(settings, first, second):
    model = mlp()
    tx = sf.recipes.load(f"a_stage: {{a_modifiers: {{GPTQModifier: {{{settings}}}}}}}").build(model)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    formats = [getattr(small[f"fc{at}.weight"], "format", None) for at in (1, 2)]
    assert [format and format.bits for format in formats] == [first, second]


def test_the_arguments_of_a_weight_pruning_config_need_no_type():
    recipe = sf.recipes.load({"target_sparsity": 0.5, "end_step": 4, "backend": None})
    assert recipe.data["chain"][0]["prune"]["score"] == "snip_momentum"


def test_a_name_is_checked_while_a_variable_is_unset():
    with pytest.raises(ValueError, match="'bogus' is no link"):
        sf.recipes.load("{variables: {s: null}, chain: [prune: {sparsity: =s}, bogus]}")


def test_a_number_may_be_in_quotes():
    assert sf.recipes.load(tagged("EpochRange end_epoch: '3'")).steps(1) == 3
