"""The reference pages name every key, and their examples work."""

import re

import pytest
from pydantic import BaseModel

from kilonet.config.recipe import Recipe
from kilonet.layers import LAYER_TYPES
from kilonet.models.lookup import load_blueprint, model_names
from tests.support.commands import REPOSITORY

PAGE = (REPOSITORY / "docs/recipes.md").read_text("utf-8")


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel) and section is Recipe:
            yield from keys_of(type(field.default), f"{name}.")
        else:
            yield prefix + (field.alias or name)


def test_the_table_of_recipe_keys_is_the_codes():
    table = PAGE.partition("## Keys")[2].partition("## Models")[0]
    assert re.findall(r"^\| `([\w.]+)`", table, re.MULTILINE) == list(keys_of(Recipe))


def test_every_model_layer_and_layer_key_is_named():
    words = {*model_names(), *LAYER_TYPES, *(key for layer in LAYER_TYPES.values() for key in keys_of(layer))}
    assert {word for word in words if f"`{word}`" not in PAGE} == set()


@pytest.mark.parametrize(("language", "file"), [("yaml", "net.yaml"), ("python", "net.py")])
def test_the_example_networks_build(tmp_path, language, file):
    (tmp_path / file).write_text(re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load_blueprint(str(tmp_path / file)).network(10).parameter_count > 1000
