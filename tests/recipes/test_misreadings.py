"""A recipe means what it says or is refused: no name, setting or document is dropped."""

import pytest
from torch import nn

import sparsefn as sf
from tests.recipes.test_importers import tagged

NAMES = ("q_proj", "o_proj", "down_proj")
MODEL = nn.ModuleDict(
    {
        "block": nn.ModuleDict({name: nn.Linear(8, 8) for name in NAMES}),
        "classifier": nn.Linear(8, 8),
    }
)
PRUNE = "chain: [prune: {sparsity: 0.5}]\n"
RAMP = "GMPruning init_sparsity: 0, end_epoch: 1"


def untagged(modifiers):
    return f"a_stage:\n  a_modifiers: {{{modifiers}}}"


def by_step(settings):
    return f"pruning_type: magnitude\n{settings}"


def two_groups(target):
    first = "a: {targets: [Linear], weights: {num_bits: 4}}"
    second = f"b: {{targets: ['{target}'], weights: {{num_bits: 8}}}}"
    return untagged(f"QuantizationModifier: {{config_groups: {{{first}, {second}}}}}")


def compressed(text):
    tx = sf.recipes.load(text).build(MODEL, 1)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(MODEL)))
    return {name.split(".")[-2] for name, x in small.items() if isinstance(x, sf.Compressed)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (by_step("excluded_op_names: [clasifier]"), "'clasifier'.*'classifier' would be compr"),
        (by_step("op_names: [q_proj, down_prj]"), "'down_prj'.*'down_proj' would be missed"),
        (by_step("op_names: ['q_proj|down_prj']"), "'down_prj'.*'down_proj'"),
        (two_groups("re:.*down_prj"), "'down_prj'.*'down_proj'"),
        (two_groups("down_proj"), "'down_proj'.*'block.down_proj'"),
        (untagged("GPTQModifier: {scheme: W8A8, ignore: ['*.down_prj']}"), "'down_proj'"),
        (tagged("Quantization scheme_overrides: {Liner: {weights: null}}"), "'Liner'.*'Linear'"),
        (tagged("Quantization submodules: [block, clasifier]"), "'classifier'"),
    ],
)
def test_a_misspelt_name_is_refused(text, message):
    with pytest.raises(ValueError, match=rf"line \d: .*{message}"):
        sf.recipes.load(text).build(MODEL, 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("excluded_op_names: [classifier, pooler, '.*embeddings*', out_proj, k_proj]", NAMES),
        ("op_names: [q_proj, k_proj, fc1]", ["q_proj"]),
        ("op_names: [q_proj]\nexcluded_op_names: [clasifier]", ["q_proj"]),
    ],
)
def test_names_that_change_nothing_may_match_nothing(settings, expected):
    assert compressed(by_step(settings)) == set(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (untagged("QuantizationModifier: {targets: Linear}"), "targets.*no scheme"),
        (untagged("GPTQModifier: {targets: Linear, ignore: [a]}"), "targets.*no scheme"),
        (two_groups("Linear"), "targets of the group b has 'Linear', as a does"),
        (untagged("SparseGPTModifier: {sparsity: 0.7, mask_structure: 2:4}"), "sparsity.*be 0.5"),
        (untagged("GPTQModifier: {scheme: W4A16, quantize: false}"), "quantize.*is off"),
        (untagged("GPTQModifier: {scheme: {weights: {block_structure: [8, 8]}}}"), "block_struc"),
        (untagged("SmoothQuantModifier: {}, GPTQModifier: {scheme: W4A16}"), "SmoothQuant.*AWQ"),
        (untagged("SmoothQuantModifier: {}, AWQModifier: {scheme: W8A8}"), "SmoothQuant.*AWQ"),
        (tagged(f"{RAMP}, params: [a, b], final_sparsity: {{0.5: [a]}}")[1:], "params.*'b'"),
        (by_step("target_sparsity: 0.9\npattern: 2:4"), "target_sparsity.*be 0.5"),
        (by_step("update_frequency: 3"), "update_frequency.*pruning_frequency"),
        (by_step("method: per_channel"), "'per_channel' is no method"),
        (by_step("reg_coeff: 0.1"), "reg_coeff.*reg_type"),
        (by_step("parameters: {reg_coeff: 0.1}"), "reg_coeff.*reg_type"),
        ("chain:\n- prune: {<<: {sparsity: 0.7}, <<: {sparsity: 0.2}}", "'sparsity' is repeated"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(text, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        sf.recipes.load(text)


@pytest.mark.parametrize(
    "modifier",
    ["QuantizationModifier: {ignore: [a]}", "GPTQModifier: {targets: Linear, percdamp: 0.01}"],
)
def test_no_scheme_means_int8_in_sparseml(modifier):
    links = sf.recipes.load(untagged(modifier)).data["stages"][0]["chain"]
    assert [next(iter(link.values()))["format"]["integer"]["bits"] for link in links] == [8, 8]


@pytest.mark.parametrize(
    "settings",
    [
        "<<: [{sparsity: 0.5}, {sparsity: 0.2}]",
        "<<: {sparsity: 0.7}, <<: {sparsity: 0.2}, sparsity: 0.5",
    ],
)
def test_merges_may_differ_where_yaml_says_which_wins(settings):
    assert sf.recipes.load(f"chain: [prune: {{{settings}}}]") == sf.recipes.load(PRUNE)


@pytest.mark.parametrize("second", ["# Then\nchain: [keep_zeros]", tagged("EpochRange")])
def test_a_second_document_is_not_taken_for_markdown(second):
    with pytest.raises(ValueError, match="several YAML documents"):
        sf.recipes.load(f"---\n{PRUNE}---\n{second}")


def test_markdown_may_quote_a_recipe():
    text = f"---\n{PRUNE}---\n# Notes\nUsage: see below\n```yaml\nchain: []\n```\n"
    assert sf.recipes.load(text) == sf.recipes.load(PRUNE)


def test_an_override_of_an_unused_variable_is_refused():
    with pytest.raises(ValueError, match=r"line 1: nothing uses.*=sparsity"):
        sf.recipes.load("variables: {sparsity: 0.5}\n" + PRUNE, sparsity=0.9)
    aliased = sf.recipes.load("variables: {s: &a 0.5}\nchain: [prune: {sparsity: *a}]", s=0.9)
    assert aliased.data["chain"] == [{"prune": {"sparsity": 0.9}}]


def test_sparseml_may_declare_variables_for_its_trainer():
    text = tagged(f"{RAMP}, final_sparsity: 0.5", head="num_epochs: 1\nfinal_sparsity: 0.5")
    assert sf.recipes.load(text, num_epochs=2) == sf.recipes.load(text)
    with pytest.raises(ValueError, match=r"line 4: .*eval\(final_sparsity\)"):
        sf.recipes.load(text, final_sparsity=0.9)


def test_a_joined_recipe_does_not_replace_its_inputs(tmp_path):
    path, first = tmp_path / "a.yaml", sf.recipes.load(PRUNE)
    first.save(path)
    joined = sf.recipes.join(sf.recipes.load("chain: []"), sf.recipes.load(path))
    with pytest.raises((ValueError, FileExistsError), match=r"a\.yaml"):
        joined.save(path)
    assert sf.recipes.load(path) == first
