from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet.config.catalog import shipped_recipes
from kilonet.config.recipe import Recipe
from kilonet.models.lookup import load_blueprint
from tests.support.datasets import TINY_RECIPE


def read(tmp_path, content, *overrides):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_blueprint(str(path), overrides).recipe


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_by_name(name):
    assert load_blueprint(name).network(10).parameter_count > 0


def test_the_last_override_wins_and_leaves_its_neighbours():
    overrides = ["optimizer.lr=1", "optimizer.lr=2e-1", "augment.crop_scale=[0.5, 1]", "schedule={name: constant}"]
    recipe = load_blueprint("imagenette-64", overrides).recipe
    assert (recipe.optimizer.lr, recipe.optimizer.weight_decay, recipe.optimizer.nesterov) == (0.2, 5e-4, True)
    assert (recipe.augment.crop_scale, recipe.schedule.name, recipe.schedule.warmup_epochs) == ((0.5, 1), "constant", 1)


def test_numbers_are_read_as_people_mean_them(tmp_path):
    recipe = read(tmp_path, "{model: resnet18, epochs: 010, batch: 1_024, log_every: 1e3, optimizer: {lr: 5E-4}}")
    assert (recipe.epochs, recipe.batch, recipe.log_every, recipe.optimizer.lr) == (10, 1024, 1000, 0.0005)


@pytest.mark.parametrize(
    "saved",
    [
        TINY_RECIPE.replace("\n", "\r\n").encode(),
        TINY_RECIPE.encode("utf-8-sig"),
        TINY_RECIPE.encode("utf-16"),
        ("\n\n" + TINY_RECIPE.replace("\n", "  \n\n")).encode(),
        TINY_RECIPE.rstrip().encode(),
    ],
    ids=["crlf", "bom", "utf-16", "blank lines", "no final newline"],
)
def test_a_recipe_as_people_save_it(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, TINY_RECIPE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: resnet18\nepoch: 3", "line 2: epoch: unknown key; did you mean 'epochs'"),
        ("Model: resnet18", "line 1: Model: unknown key; did you mean 'model'"),
        ("model: resnet18\noptimizer:\n  momentun: 1", "line 3: optimizer.momentun: .*did you mean 'momentum'"),
        ("model: resnet18\nbatch: many", "line 2: batch: should be a valid integer.*'many'"),
        ("model: resnet18\nbatch: true", "batch: should be a number"),
        ("model: resnet18\nepochs: 1.5", "epochs: should be a valid integer"),
        ("model: resnet18\noptimizer: {lr: .nan}", "optimizer.lr: should be a finite number"),
        ("model: resnet18\noptimizer: sgd", "optimizer: should be a mapping"),
        ("model: resnet18\nschedule: {name: cosin}", "did you mean 'cosine'"),
        ("model: resnet18\naugment: {crop_scale: [1, 0.5]}", "augment.crop_scale: should give the lower bound first"),
        ("model: resnet18\nbatch: 48", r"micro_batch \(32\) must divide batch \(48\)"),
        ("model: resnet18\nreduce: fp16", "reduce: 'fp16' is not known"),
        ("model: resnet19", "line 1: model: 'resnet19' is not known; did you mean"),
        ("model: nowhere.yaml", "nowhere.yaml: no such file"),
        ("epochs: 3", "model: is required"),
        ("model: resnet18\nseed: 1\nseed: 2", "line 3: .*'seed' is given twice"),
        ("model: resnet18\noptimizer:\n\tlr: 1", "line 3: not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "should be a YAML recipe"),
        (b"model: caf\xe9", "not UTF-8"),
        pytest.param("model: " + "[" * 5000, "nested more than 16 deep", id="deep"),
        ("model: &self [*self]", "nested more than 16 deep"),
        pytest.param("#" * 2_000_000, "larger than", id="large"),
        pytest.param(
            "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12)),
            "once its aliases are expanded",
            id="aliases",
        ),
    ],
)
def test_a_bad_recipe_names_file_line_and_key(tmp_path, text, message):
    with pytest.raises(InputError, match=f"recipe.yaml.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "command line: optimiser: unknown key; did you mean 'optimizer'"),
        ("optimizer.lr=fast", "command line: optimizer.lr: should be a valid number"),
        ("batch.size=1", "command line: batch.size: 'batch' has no keys"),
        ("epochs", "epochs: an override should be KEY=VALUE"),
    ],
)
def test_a_bad_override_is_blamed_on_the_command_line(override, message):
    with pytest.raises(InputError, match=message):
        load_blueprint("imagenette-64", [override])


@settings(max_examples=400)
@given(
    st.integers(0, len(TINY_RECIPE)),
    st.integers(0, 12),
    st.lists(
        st.sampled_from([*"[]{}:,-&*!?#~\n\t '\"0.e", "null", "<<", "!!int ", "2026-13-01", "9" * 30]), max_size=4
    ),
)
def test_any_damage_loads_or_is_refused(tmp_path, start, length, inserted):
    (tmp_path / "recipe.yaml").write_text(TINY_RECIPE[:start] + "".join(inserted) + TINY_RECIPE[start + length :])
    with suppress(InputError):
        assert load_blueprint(str(tmp_path / "recipe.yaml")).network(3).trace(2, training=True).ops


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant", "warmup_epochs": 2}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"name": "step", "milestones": [1, 2.5], "factor": 0.5}, [1, 1, 0.5, 0.5, 0.5, 0.25]),
        ({"name": "polynomial", "power": 2, "warmup_epochs": 1}, [0.5, 1, 1, 9 / 16, 4 / 16, 1 / 16]),
        ({"name": "cosine", "warmup_epochs": 1.5}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ({"name": "cosine", "warmup_epochs": 3}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
def test_learning_rates_over_three_epochs_of_two_updates_and_past_them(schedule, expected):
    recipe = Recipe(model="resnet18", epochs=3, optimizer={"lr": 1}, schedule=schedule)
    assert [recipe.learning_rate(2, step) for step in range(1, 8)] == pytest.approx([*expected, expected[-1]])
