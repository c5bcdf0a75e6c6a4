"""Tables that are not delimited text: JSON, JSON Lines, COCO's annotations and MATLAB's struct arrays."""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from kilonet.errors import InputError
from kilonet.host.text import numbered_lines
from kilonet_workers.data.forms.names import IMAGE_SUFFIXES

Objects = Iterator[tuple[int, dict[str, Any]]]  # each with its line, or its position in the array


def json_value(content: bytes | str, name: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid JSON: {error}") from None


def matlab_variables(content: bytes, name: str) -> dict[str, Any]:
    """A .mat file's non-empty variables, with arrays as lists and structs as dicts."""
    from scipy.io import loadmat

    try:
        variables = loadmat(io.BytesIO(content), simplify_cells=True)
    except Exception as error:  # SciPy's reader raises many types
        raise InputError(f"{name}: not a MATLAB file that can be read ({type(error).__name__}: {error})") from None
    plain = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in variables.items()}
    return {key: value for key, value in plain.items() if not key.startswith("__") and value != []}


def json_lines(content: bytes, name: str) -> Objects:
    for number, line in numbered_lines(content, name):
        if not isinstance(found := json_value(line, f"{name}, line {number}"), dict):
            raise InputError(f"{name}, line {number}: should hold one JSON object")
        yield number, found


def json_objects(content: bytes, name: str) -> list[dict[str, Any]]:
    """A JSON file's rows, from a list of objects, COCO's annotations, or a mapping of paths to labels."""
    value = json_value(content, name)
    if isinstance(value, dict) and value.keys() >= {"images", "annotations", "categories"}:
        try:
            return _from_coco(value)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{name}: its images, annotations and categories do not fit together ({error!r})"
            ) from None
    if isinstance(value, dict) and all(
        isinstance(label, str | int) or (isinstance(label, list) and path.lower().endswith(IMAGE_SUFFIXES))
        for path, label in value.items()
    ):
        return [{"path": path, "label": label} for path, label in value.items()]
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        return value
    raise InputError(f"{name}: should hold a list of objects, COCO's annotations, or a mapping of paths to labels")


def matlab_objects(content: bytes, name: str) -> list[dict[str, Any]]:
    for array in matlab_variables(content, name).values():
        if isinstance(array, list) and all(isinstance(row, dict) for row in array):
            return array
    raise InputError(f"{name}: holds no array of structs")


def _from_coco(value: dict[str, Any]) -> list[dict[str, Any]]:
    """One row for each annotation, and an unlabelled one for each image that has none.

    If category names repeat, as iNaturalist's do across kingdoms, each gets its ID appended.
    """
    files = {image["id"]: image["file_name"] for image in value["images"]}
    names = {category["id"]: category["name"] for category in value["categories"]}
    if len(set(names.values())) < len(names):
        names = {key: f"{name} ({key})" for key, name in names.items()}
    pairs = [(annotation["image_id"], names[annotation["category_id"]]) for annotation in value["annotations"]]
    labelled = {key for key, _ in pairs}
    pairs += [(key, "") for key in files if key not in labelled]
    return [{"file_name": files[key], "category": name} for key, name in pairs]
