"""The reference pages name every key, and their examples work."""

import json
import re
import shlex

import pytest
from pydantic import BaseModel

from kilonet import nn
from kilonet.config.catalog import shipped_recipes
from kilonet.config.choices import KINDS
from kilonet.config.recipe import Recipe
from kilonet.graph.function import FUNCTIONS
from kilonet.layers import LAYER_TYPES
from kilonet.models.lookup import load_blueprint, model_names
from tests.support.commands import REPOSITORY

RECIPES_PAGE, DARKNET_PAGE, TIMM_PAGE, LAYERS_PAGE, MODELS_PAGE, FORMATS_PAGE = (
    (REPOSITORY / f"docs/{name}.md").read_text("utf-8")
    for name in ("recipes", "darknet", "timm", "layers", "models", "formats")
)


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        if name in KINDS and section is Recipe:
            continue
        if isinstance(field.default, BaseModel) and section is Recipe:
            yield from keys_of(type(field.default), f"{name}.")
        else:
            yield prefix + (field.alias or name)


def keys_in_tables(page, heading, next_heading):
    """Returns the first cell of each table row between the two headings."""
    text = page.partition(f"\n{heading}\n")[2].partition(f"\n{next_heading}\n")[0]
    return re.findall(r"^\| `([\w.]+)`", text, re.MULTILINE)


def test_the_two_pages_list_each_top_level_key_once_in_the_codes_order():
    general = keys_in_tables(RECIPES_PAGE, "## Keys", "### `optimizer`")
    darknet = keys_in_tables(DARKNET_PAGE, "## Recipe keys", "### Darknet's optimiser")
    assert darknet == [key for key in keys_of(Recipe) if key in darknet]
    assert general == [key for key in keys_of(Recipe) if key not in darknet]


@pytest.mark.parametrize("section", KINDS)
def test_a_sections_table_gives_each_key_with_the_names_that_take_it(section):
    names, expected = list(KINDS[section]), {}
    for name, kind in KINDS[section].items():
        for key in keys_of(kind):
            expected.setdefault(key, []).append(name)
    rows = re.findall(rf"^\| `{section}\.(\w+)` \| .*? \| (.*?) \|", RECIPES_PAGE, re.MULTILINE)
    documented = {key: list(names) if cell == "all" else re.findall(r"\w+", cell) for key, cell in rows}
    for key in re.findall(rf"^\| `{section}\.(\w+)` \|", DARKNET_PAGE, re.MULTILINE):
        documented.setdefault(key, []).append("darknet")
    assert documented == expected


def test_every_model_layer_and_layer_key_is_named():
    words = {*model_names(), *LAYER_TYPES, *(key for layer in LAYER_TYPES.values() for key in keys_of(layer))}
    assert {word for word in words if f"`{word}`" not in RECIPES_PAGE + LAYERS_PAGE} == set()


@pytest.mark.parametrize(("language", "file"), [("yaml", "net.yaml"), ("python", "net.py")])
def test_the_example_networks_build(tmp_path, language, file):
    (tmp_path / file).write_text(re.search(f"```{language}\n(.*?)```", LAYERS_PAGE, re.DOTALL)[1])
    assert load_blueprint(str(tmp_path / file)).network(10).parameter_count > 1000


@pytest.mark.parametrize("index", [0, 1])
def test_the_example_modules_build(tmp_path, index):
    (tmp_path / "net.py").write_text(re.findall("```python\n(.*?)```", MODELS_PAGE, re.DOTALL)[index])
    assert load_blueprint(str(tmp_path / "net.py")).network(10).parameter_count > 100_000


def test_the_page_on_models_names_all_of_nn():
    initializers = [name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")]
    assert {name for name in (*nn.__all__, *initializers) if not re.search(rf"`(nn\.)?{name}\b", MODELS_PAGE)} == {
        "Value"
    }


def test_the_page_on_files_names_every_kind_of_node():
    assert {kind for kind in FUNCTIONS if f"`{kind}`" not in FORMATS_PAGE} == set()


def test_the_example_of_extending_follows_the_linear_rule(tmp_path):
    (tmp_path / "mine.yaml").write_text(re.search("```yaml\n(.*?)```", RECIPES_PAGE, re.DOTALL)[1])
    recipe = load_blueprint(str(tmp_path / "mine.yaml")).recipe
    assert (recipe.model, recipe.schedule.name, recipe.peak_lr) == ("resnet50", "cosine", 0.4)


def test_each_default_that_the_table_gives_as_a_value_is_the_codes():
    defaults, checked = {}, 0
    for section, kinds in KINDS.items():
        for kind in reversed(kinds.values()):
            defaults |= {f"{section}.{key}": value for key, value in kind().model_dump(mode="json").items()}
    plain = Recipe(model="test").model_dump(mode="json")
    defaults |= plain | {f"fusion.{key}": value for key, value in plain["fusion"].items()}
    row = r"^\| `([\w.]+)` \| ([\d.e\[\], -]+|true|false|none|`\w+`) \|"
    for key, cell in re.findall(row, RECIPES_PAGE + DARKNET_PAGE, re.MULTILINE):
        if key in defaults and cell.strip("`") not in defaults:
            value = cell.strip("`") if "`" in cell else json.loads(cell.replace("none", "null"))
            assert defaults[key] in (value, [value] * 4), key
            checked += 1
    assert checked > 70


def test_every_recipe_key_on_the_timm_page_exists():
    known = set(keys_of(Recipe))
    for section, kinds in KINDS.items():
        for kind in kinds.values():
            known.update(keys_of(kind, f"{section}."))
    flag_table = TIMM_PAGE.partition("\n## Flags\n")[2].partition("\n## ")[0]
    kilonet_column = " ".join(re.findall(r"^\| `.*? \| (.*?) \|", flag_table, re.MULTILINE))
    in_table = set(re.findall(r"`(\w[\w.]*)[`=]", kilonet_column))
    # Elsewhere a key is told from other code by its dot or underscore, or by being given a value.
    elsewhere = set(re.findall(r"`'?([a-z]+[._][a-z_.]+|[a-z]+(?==))", TIMM_PAGE)) - {"train.py"}
    assert len(in_table) > 40
    assert (in_table | elsewhere) - known == set()


def test_each_setting_on_the_timm_page_loads():
    settings = re.findall(r"`'?([\w.]+=[^`']+)", TIMM_PAGE)
    assert len(settings) > 10
    for setting in settings:
        load_blueprint("resnet50", [setting])


def test_the_translated_timm_command_loads_with_every_key_in_effect():
    command = re.search(r"```sh\n(kilonet train .*?)```", TIMM_PAGE, re.DOTALL)[1]
    words = shlex.split(command.replace("\\\n", " "))
    blueprint = load_blueprint(words[2], [word for word in words if "=" in word])
    assert blueprint.problems(blueprint.network()) == []
    recipe = blueprint.recipe
    gpus = int(re.search(r"--nproc_per_node=(\d+)", TIMM_PAGE)[1])
    batch_per_gpu = int(re.search(r" -b (\d+)", TIMM_PAGE)[1])
    assert (recipe.micro_batch, recipe.batch) == (batch_per_gpu, batch_per_gpu * gpus)
    assert recipe.peak_lr == float(re.search(r" --lr (\S+)", TIMM_PAGE)[1])


def test_the_table_of_published_recipes_is_the_files():
    page = (REPOSITORY / "docs/imagenet.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| .*? \| ([\d,]+).*? \| (\S+) \| (\S+) \| (\S+%) \|", page, re.MULTILINE)
    texts = {name: path.read_text("utf-8") for name, path in shipped_recipes().items()}
    assert {name for name, *_ in rows} == {name for name, text in texts.items() if "Published:" in text}
    for name, *counts, top1 in rows:
        recipe = load_blueprint(name).recipe
        assert counts == [f"{n:,}" for n in (recipe.max_batches or recipe.epochs, recipe.batch, recipe.micro_batch)]
        assert f"Published: {top1} top-1" in texts[name]


@pytest.mark.parametrize(
    "page", sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
