import subprocess
import sys
from typing import Any

import jsonschema
import numpy as np
import pytest
import torch

import sparsefn as sf
from sparsefn.recipes import documents, signatures, vocabulary
from tests.recipes.test_importers import GRADUAL, neural_compressor, tagged
from tests.support import MODEL, assert_same, idle, train

NO, YES = ["off", "Off", "'false'", "'no'", "NO", "n", "0"], ["on", "'True'", "yes", "y", "1"]


def shipped(text, **overrides):
    tx = sf.recipes.load(text, **overrides).build(MODEL, 1)
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(MODEL)))


def untagged(modifiers):
    return f"a_stage:\n  a_modifiers:\n    {modifiers}"


@pytest.mark.parametrize("word", NO + YES)
def test_a_boolean_means_the_same_in_every_spelling_and_place(word):
    ours = "chain: [quantize: {format: {integer: {bits: 4, symmetric: %s}}}]"
    group = f"{{a: {{weights: {{symmetric: {word}}}}}}}"
    results = [
        shipped(ours % word),
        shipped(f"variables: {{s: {word}}}\n" + ours % "=s"),
        shipped("variables: {s: null}\n" + ours % "=s", s=documents.parse(word)),
        shipped(untagged(f"QuantizationModifier: {{config_groups: {group}}}")),
    ]
    names = [small["fc1.weight"].format.name for small in results]
    assert [name.startswith("int") for name in names] == [word in YES] * 4
    stages = f"stages: [{{length: 2}}, {{length: 3, alongside: {word}}}]"
    assert sf.recipes.load(stages).steps() == (3 if word in YES else 5)
    text = tagged(f"GMPruning {GRADUAL}, global_sparsity: {word}")
    assert ("budget" in sf.recipes.load(text).data["chain"][0]["prune"]) == (word in YES)


@pytest.mark.parametrize(
    ("link", "setting", "values"),
    [
        (
            "prune",
            "sparsity",
            ["true", "'0.5'", "null", ".nan", "1e999", "[0.5]", "{a: no}", "=flag"],
        ),
        ("prune", "phased", ["maybe", "2", "[true]"]),
        ("prune", "end", ["true", "'3'", "[3]", "{weeks: 1}", "{}", ".inf"]),
        ("prune", "where", ["3", "null", "[0.1]", "true"]),
        ("prune", "score", ["3", "false", "[magnitude]"]),
        ("prune", "behind", ["1", "later"]),
        ("lora", "rank", ["2.5", "true", "'2'", "[2]", "null"]),
        ("clip_by_global_norm", "max_norm", ["yes", "[1, 2]", "one"]),
    ],
)
def test_a_wrong_type_is_refused_with_its_line_and_setting(link, setting, values):
    needed = "sparsity: 0.5" if link == "prune" and setting != "sparsity" else ""
    for value in values:
        text = f"variables: {{flag: true}}\nchain:\n- {link}:\n    {needed}\n    {setting}: {value}"
        with pytest.raises(ValueError, match=f"line 5: {setting} of {link} has the wrong type"):
            sf.recipes.load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chain: []\nlearning_rate: [0.1, 0.2]", "line 2: learning_rate"),
        ("chain: []\nlearning_rate:\n  a: 0.1\n  b: on", "line 4: learning_rate"),
        ("chain: []\nlearning_rate: {cosine: {start: [1], steps: 2}}", "line 2: start of cosine"),
        ("chain: []\nlength: yes", "line 2: length"),
        ("chain: []\nsparsefn: true", "line 2: its version"),
        ("chain: []\noptimizer:\n  sgd:\n    momentum: true", "line 4: momentum of sgd"),
        ("chain: []\nsolver:\n  gptq:\n    by_activity: 0.5", "line 4: by_activity of gptq"),
        (
            "chain: [quantize: {format: {integer: {bits: 4, symmetric: null}}}]",
            "symmetric of integer",
        ),
        ("variables: {a: yes}\nchain: [prune: {sparsity: =a / 2}]", "line 2.*a is no number"),
        (
            "chain:\n- prune: {sparsity: 0.5}\n  prune: {sparsity: 0.9}",
            "line 3.*'prune' is repeated",
        ),
        ("variables:\n  a: 1\n  a: 2\nchain: []", "line 3.*'a' is repeated"),
        ("stages:\n- chain: [keep_zeros]\n  chain: []", "line 3.*'chain' is repeated"),
    ],
)
def test_the_rest_of_our_format_is_checked_too(text, message):
    with pytest.raises(ValueError, match=message):
        sf.recipes.load(text)


@pytest.mark.parametrize("value", [True, "0.5", float("nan"), [0.5], None, np.float32(0.5)])
def test_an_override_is_checked_like_the_file(value):
    for text, key in (
        ("chain: [prune: {sparsity: 0.1}]", "sparsity"),
        ("variables: {s: 0.1}\nchain: [prune: {sparsity: =s}]", "s"),
    ):
        with pytest.raises(ValueError, match=r"wrong type|cannot be written|pass s="):
            sf.recipes.load(text, **{key: value}).build(MODEL)


def test_what_is_unambiguous_is_read():
    expected = sf.dense(shipped("chain: [quantize: {format: {integer: {bits: 4}}}]"))
    for text in (
        "variables: {b: 8}\nchain: [quantize: {format: {integer: {bits: =b / 2}}}]",
        "name: off\nchain: [quantize: {format: {integer: {bits: 4, bits: 4, power_of_two: null}}}]",
        "variables: {a: &x {bits: 8}, b: &x {bits: 4}}\nchain: [quantize: {format: {integer: {<<: *x}}}]",
    ):
        assert_same(sf.dense(shipped(text)), expected)


def test_a_schedule_in_a_later_stage_counts_from_that_stage():
    ramp = "{linear: {start: 0, end: 0.5, steps: 2}}"
    text = f"stages: [{{length: 3}}, {{chain: [prune: {{sparsity: {{'*': {ramp}}}, end: 2, every: 1}}]}}]"
    tx = sf.recipes.load(text).build(MODEL)
    assert [sf.sparsity(train(tx, steps)[0]) for steps in (3, 4, 5)] == [0, 0.25, 0.5]


def test_a_link_inside_during_keeps_its_own_clock_in_a_later_stage():
    clip = "{clip_by_global_norm: {max_norm: {linear: {start: 1, end: 2, steps: 1}}}}"
    text = f"stages: [{{length: 2}}, {{learning_rate: 1, chain: [during: {{tx: {clip}}}]}}]"
    tx = sf.recipes.load(text).build(torch.nn.Linear(1, 1, bias=False), optimizer=sf.sgd)
    params = {"weight": torch.zeros(1, 1)}
    state, sizes = tx.init(params), []
    for _ in range(4):
        updates, state = tx.update({"weight": torch.full((1, 1), 9.0)}, state, params)
        sizes.append(-float(updates["weight"]))
    assert sizes[2:] == pytest.approx([1, 2])


def test_the_optimizer_takes_schedules_and_tuples():
    text = (
        "optimizer: {adamw: {betas: [0.5, 0.9], weight_decay: {constant: {value: 0.5}}}}\nchain: []"
    )
    tx, params = sf.recipes.load(text).build(MODEL, learning_rate=1.0), sf.params(MODEL)
    assert_same(idle(tx, params, tx.init(params))[0]["fc1.bias"], params["fc1.bias"] / 2)


def test_every_built_in_setting_has_a_type_that_yaml_can_give():
    for kind, functions in vocabulary.BUILT_IN.items():
        for name, function in functions.items():
            for key, setting in signatures.settings_of(kind, function).items():
                assert Any not in (setting.annotation, setting.type), (name, key)


@pytest.mark.parametrize(
    ("format", "is_valid"),
    [
        ({"integer": {"bits": 16, "block": [None, 4]}}, True),
        ({"integer": {"bits": "=bits", "symmetric": "=flag"}}, True),
        ({"codebook": {"levels": [-1, 0, 0.5, 1], "group": 4}}, True),
        ({"integer": {"bits": 2.5}}, False),
        ({"integer": {"bits": True}}, False),
        ({"fp8": {"kind": "e3m4"}}, False),
    ],
)
def test_the_schema_and_the_loader_agree(format, is_valid):
    data = {"variables": {"bits": 4, "flag": True}, "chain": [{"quantize": {"format": format}}]}
    assert jsonschema.Draft202012Validator(sf.recipes.json_schema()).is_valid(data) == is_valid
    if is_valid:
        assert isinstance(shipped(data)["fc1.weight"], sf.Compressed)
    else:
        with pytest.raises(ValueError, match="wrong type"):
            sf.recipes.load(data)


GROUP = "config_groups: {a: {%s}}"
BY_STEP = "weight_compression_pytorch"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            untagged("QuantizationModifier: {kv_cache_scheme: {num_bits: 8}}"),
            "line 3: kv_cache_scheme",
        ),
        (untagged("GPTQModifier: {kv_cache_scheme: {}}"), "line 3: kv_cache_scheme"),
        (untagged("QuantizationModifier: {config_groups: {}}"), "line 3: config_groups.*empty"),
        (untagged("QuantizationModifier: {scheme: ''}"), "scheme.*empty"),
        (untagged("QuantizationModifier: {%s}" % (GROUP % "targets: [a]")), "quantizes nothing"),
        (
            untagged("QuantizationModifier: {scheme: W8A8, %s}" % (GROUP % "weights: {}")),
            "Keep one",
        ),
        (untagged("QuantizationModifier: {scheme: W8A8, weight_bits: 4}"), "weight_bits"),
        (untagged("QuantizationModifier: {scheme: W8A8, targets: []}"), "targets.*empty"),
        (untagged("QuantizationModifier: {scheme: W8A8, ignore: {a: b}}"), "ignore.*wrong type"),
        (
            untagged("GPTQModifier: {%s}" % (GROUP % "weights: {num_bits: 4.5}")),
            "num_bits of weights",
        ),
        (
            untagged(
                "GPTQModifier: {%s}" % (GROUP % "weights: {strategy: channel, group_size: 4}")
            ),
            "group_size",
        ),
        (
            untagged("GPTQModifier: {%s}" % (GROUP % "weights: {strategy: block}")),
            "block_structure",
        ),
        (
            untagged("GPTQModifier: {%s}" % (GROUP % "input_activations: {strategy: token}")),
            "dynamic",
        ),
        (
            untagged("GPTQModifier: {%s}" % (GROUP % "input_activations: {strategy: channel}")),
            "strategy",
        ),
        (untagged("GPTQModifier: {quantize: off}"), "quantize of GPTQModifier"),
        (untagged("SparseGPTModifier: {}"), "needs the setting 'sparsity'"),
        (untagged("SmoothQuantModifier: {}"), "only together with a quantizer"),
        (
            untagged("GPTQModifier: {scheme: W4A16}\n    GPTQModifier: {scheme: W8A8}"),
            "line 4.*repeated",
        ),
        (
            untagged("GPTQModifier: {scheme: W4A16}\n  b_modifers: {SparseGPTModifier: {}}"),
            "line 4: 'b_modifers'",
        ),
        (untagged("GPTQModifier: {scheme: W4A16}\nb: {c: {SparseGPTModifier: {}}}"), "line 4: 'b'"),
        (tagged("ConstantPruning params: []"), "params.*empty"),
        (tagged("TrainableParams params: __ALL__"), "needs the setting 'trainable'"),
        (tagged(f"GMPruning {GRADUAL}".replace("0.25", "25")), "line 3: init_sparsity"),
        (tagged(f"GMPruning {GRADUAL}, leave_enabled: never"), "line 3: leave_enabled"),
        (tagged("EpochRange end_epoch: true"), "line 3: end_epoch"),
        (tagged("SetLearningRate learning_rate: 1, param_groups: [0.5]"), "param_groups"),
        (tagged("Quantization weight_qconfig_kwargs: {quant_min: -7}"), "'quant_min'"),
        (
            tagged("GMPruning init_sparsity: 0, final_sparsity: {eval(1/2): [a], 0.5: [b]}"),
            "two keys",
        ),
        (
            neural_compressor(BY_STEP, "end_step: 4", "target_sparsity: 90"),
            "line 2: target_sparsity",
        ),
        (neural_compressor(BY_STEP, "target_sparsity: 0.25", "pattern: 2:4"), "must be 0.5"),
        (neural_compressor(BY_STEP, "end_step: 4.5", ""), "end_step"),
        (neural_compressor(BY_STEP, "start_step: 4", ""), "before start_step"),
        (neural_compressor(BY_STEP, "end_epoch: 4", ""), "counts steps"),
        (neural_compressor(BY_STEP, "end_step: 4", "names: [a], op_names: [b]"), "one setting"),
        (neural_compressor(BY_STEP, "end_step: 4", "reg_type: group_lasso"), "reg_coeff"),
        (neural_compressor("weight_compression", "excluded_names: [a]", ""), "excluded_names"),
        (
            neural_compressor("weight_compression", "end_epoch: 1", "parameters: {patern: a}"),
            "'pattern'",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_importers_refuse_what_they_would_ignore_or_misread(text, message):
    with pytest.raises(ValueError, match=message):
        sf.recipes.load(text)


def test_a_scheme_with_targets_quantizes_only_what_it_names():
    small = shipped(
        untagged("QuantizationModifier: {targets: [fc2], scheme: {weights: {num_bits: 4}}}")
    )
    assert isinstance(small["fc1.weight"], torch.Tensor)
    assert small["fc2.weight"].format.name.startswith("int4")
    assert not small["fc2.weight"].activations


def test_an_ignore_list_may_name_other_models_layers_but_not_misspell_this_ones():
    model = torch.nn.ModuleDict({"body": MODEL, "lm_head": torch.nn.Linear(4, 4)})

    def build(ignore):
        text = untagged(f"QuantizationModifier: {{scheme: W4A16, ignore: [{ignore}]}}")
        return sf.recipes.load(text).build(model)

    build("lm_head, vision_tower, 're:.*visual.*', SiLU, body.fc3, fc1, 're:.*fc1'")
    for ignore, meant in (("lm_haed", "lm_head"), ("fc1", "body.fc1")):
        with pytest.raises(ValueError, match=f"line 3: '{ignore}'.*matches nothing.*'{meant}'"):
            build(ignore)


def test_sparseml_keeps_the_last_of_a_repeated_number():
    assert sf.recipes.load(tagged("EpochRange end_epoch: 2, end_epoch: 3")).steps(1) == 3


@pytest.mark.slow
def test_importing_sparsefn_leaves_pydantic_alone():
    code = "import sys, sparsefn; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
