import functools

import jsonschema
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import sparsefn as sf
from sparsefn.recipes import documents
from tests.support import INT4, MODEL, WEIGHTS, assert_same, idle, train

TEXT = """\
# A comment stays.
sparsefn: 1
variables: {epochs: 2, target: 0.5, late: =epochs - 0.5}
optimizer: {sgd: {momentum: 0.9}}
stages:
- name: prune
  unit: epochs
  length: =epochs
  learning_rate: {cosine: {start: 1e-1, steps: =epochs}}
  chain:
  - clip_by_global_norm: {max_norm: 1}
  - prune: {sparsity: =target, end: =late, every: 0.5, score: movement, pattern: {block: {outputs: 2, inputs: 1}}}
- name: round
  length: 3
  learning_rate: {"*.bias": 0, "*": 0.01}
  chain:
  - quantize: {where: {weights: {exclude: "fc2.*"}}, format: {integer: {bits: 4}}}
"""


def shipped(tx, steps):
    return sf.finalize(tx, *train(tx, steps))


def test_it_builds_the_chain_that_it_mirrors():
    first = sf.schedules.cosine(0.1, 8)
    rates = {
        key: sf.schedules.join([first, late], [8]) for key, late in (("*.bias", 0), ("*", 0.01))
    }
    by_hand = sf.chain(
        sf.during(sf.clip_by_global_norm(1), 0, 8),
        sf.sgd(rates, momentum=0.9),
        sf.prune(
            WEIGHTS,
            0.5,
            end=6,
            every=2,
            score=sf.scores.movement(),
            pattern=sf.patterns.block(2, 1),
        ),
        sf.quantize(sf.weights(MODEL, exclude="fc2.*"), INT4, start=8),
    )
    recipe = sf.recipes.load(TEXT)
    assert (recipe.steps(4), recipe.stages) == (11, ["prune", "round"])
    assert_same(sf.dense(shipped(recipe.build(MODEL, 4), 11)), sf.dense(shipped(by_hand, 11)))


def test_it_writes_without_loss_and_travels_with_what_it_makes(tmp_path):
    recipe = sf.recipes.load(TEXT)
    assert recipe.to_yaml() == TEXT
    changed = sf.recipes.load(TEXT, target=0.75, ramp="linear")
    assert sf.recipes.load(changed.to_yaml()) == changed != recipe
    sf.save(tmp_path / "model", shipped(changed.build(MODEL, 4), 11))
    assert sf.recipes.load(tmp_path / "model") == changed
    assert sf.load(tmp_path / "model")["fc1.weight"].mask.sum() == 32


@given(
    st.recursive(
        st.text()
        | st.integers(-(10**20), 10**20)
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.booleans()
        | st.none()
        | st.sampled_from(["2:4", "1e-7", "no", "~"]),
        st.lists,
    )
)
@pytest.mark.slow
def test_any_value_reads_back(value):
    assert documents.parse(documents.dump({"a": value})) == {"a": value}


@pytest.mark.slow
def test_the_schema_takes_recipes_and_refuses_mistakes():
    jsonschema.validate(
        yaml.safe_load(TEXT.replace("1e-1", "0.1")), schema := sf.recipes.json_schema()
    )
    for wrong in ({"prnue": {}}, {"prune": {}}, {"prune": {"sparsity": 0.5, "ned": 1}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"chain": [wrong]}, schema)


def test_joined_recipes_run_in_turn():
    text = "variables: {{s: {}}}\nlength: 2\nchain: [prune: {{sparsity: =s, start: 1}}]".format
    tx = sf.recipes.join(sf.recipes.load(text(0.25)), sf.recipes.load(text(0.5))).build(MODEL)
    assert [sf.sparsity(train(tx, steps)[0]) for steps in (1, 2, 3)] == [0.25, 0.25, 0.5]


def test_starting_at_an_epoch():
    tx = sf.recipes.load(TEXT).build(MODEL, 4, start_epoch=1.5)
    params = sf.params(MODEL)
    assert sf.metrics(tx, tx.init(params))["learning_rate"] == float(
        sf.schedules.cosine(0.1, 8)(torch.tensor(6))
    )
    assert sf.sparsity(idle(tx, params, tx.init(params))[0]) == 0.5


def test_groups_and_the_callers_own_values():
    recipe = sf.recipes.load("learning_rate: {1: 0.5}\nweight_decay: {1: 0.25}\nchain: []")
    make = functools.partial(sf.sgd, weight_decay=1.0)
    tx = recipe.build(MODEL, optimizer=make, learning_rate=0.1, param_groups=["*.weight", "*.bias"])
    params = sf.params(MODEL)
    moved = idle(tx, params, tx.init(params))[0]
    torch.testing.assert_close(
        [moved["fc1.weight"], moved["fc1.bias"]],
        [0.9 * params["fc1.weight"], 0.875 * params["fc1.bias"]],
    )
    with pytest.raises(ValueError, match="param_groups="):
        recipe.build(MODEL).init(params)


BOMB = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)
CHAIN = "chain:\n- prune:\n    sparsity: "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chain:\n- prnue: {}", "line 2: 'prnue' is no link.*'prune'"),
        (CHAIN + "0.5\n    evry: 1", "line 4: 'evry' is no setting of prune.*'every'"),
        (CHAIN + "0.5\n    score: movment", "line 4.*'movement'"),
        (CHAIN + "0.5\n    pattern: {blok: {outputs: 1}}", "line 4.*'block'"),
        (CHAIN + "1.5", "line 2.*sparsity must be from 0 to 1"),
        (CHAIN + "half", "line 3: sparsity of prune has the wrong type"),
        (CHAIN + "0.5\n    end: soon", "line 4.*no number of steps"),
        ("chain:\n- prune", "needs the setting 'sparsity'"),
        (CHAIN + "=targt\nvariables: {target: 1}", "line 3.*'target'"),
        (CHAIN + "=a\nvariables: {a: =b, b: =a}", "depends on itself"),
        (CHAIN + "=__import__('os')", "only numbers"),
        (CHAIN + "=9**9**9**9", "cannot be worked out"),
        (CHAIN + "='a' * 10**9", "no number"),
        (CHAIN + "=" + "-" * 500 + "1", "longer than"),
        (CHAIN + "!!python/object/apply:os.getcwd []", "line 3.*builds no Python objects"),
        (CHAIN + "*missing", r"line 3: the alias \*missing"),
        (CHAIN + "&a [*a]", "not defined"),
        ("chain: " + "[" * 100_000, "deeper than 32|nesting depth"),
        ("chain: " + "[" * 40 + "]" * 40, "deeper than 32"),
        (BOMB, "over 200,000 values"),
        ("chain: []\n" + "#" * 2**21, "longer than"),
        ("sparsefn: 2\nchain: []", "upgrade sparsefn"),
        ("chain:\n\t- prune", "line 2: this is not valid YAML"),
        ("title: notes\n", "needs modifiers or a chain"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_refused_with_their_line(text, message):
    with pytest.raises(ValueError, match=message):
        sf.recipes.load(text)


def test_mistakes_in_the_call():
    with pytest.raises(ValueError, match=r"'targt' is no variable.*'target'"):
        sf.recipes.load(TEXT, targt=1)
    with pytest.raises(ValueError, match="steps_per_epoch="):
        sf.recipes.load(TEXT).build(MODEL)
    with pytest.raises(FileNotFoundError):
        sf.recipes.load("no-such-recipe.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        lambda t: "\ufeff" + t,
        lambda t: t.replace("\n", "\r\n"),
        lambda t: f"---\n{t}...\n",
        lambda t: f"<!-- a -->\n---\n{t}---\n# Notes\n",
    ],
)
def test_a_file_as_people_save_it(saved, tmp_path):
    (tmp_path / "recipe").write_bytes(saved(TEXT).encode())
    assert sf.recipes.load(tmp_path / "recipe") == sf.recipes.load(TEXT)


def test_save_replaces_only_a_recipe_that_it_wrote(tmp_path):
    first, second, path = (
        sf.recipes.load(TEXT),
        sf.recipes.load(TEXT, target=0.1),
        tmp_path / "a.yaml",
    )
    first.save(path)
    assert sf.recipes.load(path).to_yaml() == TEXT
    second.save(path)
    assert sf.recipes.load(path) == second
    with pytest.raises(ValueError, match="overwrite=True"):
        sf.recipes.load(path, target=0.2).save(path)
    for users in ("# My note.\n" + path.read_text(), TEXT, "a shopping list"):
        path.write_text(users)
        with pytest.raises(ValueError, match="overwrite=True"):
            second.save(path)
        assert path.read_text() == users
    second.save(path, overwrite=True)
    assert sf.recipes.load(path) == second


def test_joining_keeps_the_one_optimizer_or_refuses():
    sgd, adam, none = (
        sf.recipes.load({"optimizer": o, "chain": []}) for o in ("sgd", "adam", None)
    )
    assert sf.recipes.join(none, sgd, sgd).data["optimizer"] == "sgd"
    with pytest.raises(ValueError, match="different optimizers"):
        sf.recipes.join(sgd, adam)
