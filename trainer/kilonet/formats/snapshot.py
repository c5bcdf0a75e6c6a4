"""Checkpoints and exports: safetensors files that hold all that is needed to rebuild their model.

docs/formats.md describes the layout. Any change to it takes a new FORMAT_VERSION and a migration.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import safetensors
from pydantic import TypeAdapter

from kilonet.config.documents import Document
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.encoding import checksum, encode
from kilonet.formats.files import publish
from kilonet.graph.tensor import HostArray, bfloat16
from kilonet.images.preprocessing import Preprocessing
from kilonet.models.definitions import dump_layers, parse_layers
from kilonet.network import Network
from kilonet.optim.optimizers import AVERAGE, MOMENTUM, SQUARES, State

FORMAT_VERSION = 3
_READABLE_VERSIONS = ("1", "2", "3")
_CHECKSUM_KEY = "checksum"
_VERSION_KEY = "kilonet_format_version"
# PyTorch's batch norm keeps this counter, and nothing reads it unless its momentum is None.
_IGNORED_SUFFIX = ".num_batches_tracked"


class DamagedFileError(InputError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path}: {problem}")
        self.path = path


@dataclass(frozen=True)
class DataFingerprint:
    """Tells one data set from another, wherever they lie. An empty field is not known."""

    names_digest: str = ""  # of the training samples' names and labels
    content_digest: str = ""
    class_counts: tuple[int, ...] = ()
    validation_digest: str = ""


@dataclass(frozen=True)
class Snapshot:
    network: Network
    recipe: Recipe
    class_names: tuple[str, ...]
    weights: dict[str, HostArray]
    display_names: tuple[str, ...] = ()  # none if they are the class names, by which data is matched
    state: State = field(default_factory=dict)
    step: int = 0
    steps_per_epoch: int | None = None  # None if it never met a data set
    data: DataFingerprint = field(default_factory=DataFingerprint)
    environment: dict[str, str] = field(default_factory=dict)  # what the bits depend on; empty if not known
    seen: int | None = None  # images, where Darknet counted them, perhaps with another batch

    @property
    def shown_names(self) -> tuple[str, ...]:
        return self.display_names or self.class_names

    @property
    def images_seen(self) -> int:
        return self.step * self.recipe.batch if self.seen is None else self.seen


@dataclass(frozen=True)
class TensorFile:
    """Any safetensors file, as float32."""

    path: Path
    weights: dict[str, HostArray]
    state: State
    metadata: dict[str, str]
    fails_checksum: bool

    @property
    def has_model(self) -> bool:
        return _VERSION_KEY in self.metadata

    def check_version(self) -> None:
        if self.has_model and (version := self.metadata[_VERSION_KEY]) not in _READABLE_VERSIONS:
            raise InputError(f"{self.path}: has format version {version}, so it needs a newer kilonet")

    def snapshot(self) -> Snapshot:
        if not self.has_model:
            raise InputError(f"{self.path}: holds tensors but no kilonet model")
        self.check_version()
        try:
            snapshot = self._decode()
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{self.path}: its metadata is damaged ({type(error).__name__})") from None
        snapshot.network.check_weights(self.weights, str(self.path))
        return snapshot

    def _decode(self) -> Snapshot:
        stored, document = self.metadata, Document(str(self.path), None)
        if stored[_VERSION_KEY] == "1":
            stored = stored | {"data": json.dumps({"names_digest": stored["data_digest"]}), "environment": "{}"}
        class_names = TypeAdapter(tuple[str, ...]).validate_json(stored["class_names"])
        preprocessing = TypeAdapter(Preprocessing).validate_json(stored["preprocessing"])
        layers = parse_layers(document, json.loads(stored["layers"]), ("layers",), as_stored=True)
        recipe = document.check(Recipe, json.loads(stored["recipe"]), ("recipe",))
        display_names = TypeAdapter(tuple[str, ...]).validate_json(stored.get("display_names", "[]"))
        if len(display_names) not in (0, len(class_names)):
            raise ValueError
        return Snapshot(
            network=Network(stored["model"], layers, len(class_names), preprocessing, recipe.freeze),
            recipe=recipe,
            display_names=display_names,
            seen=TypeAdapter(int | None).validate_json(stored.get("seen", "null")),
            class_names=class_names,
            weights=self.weights,
            state=self.state,
            step=int(stored["step"]),
            steps_per_epoch=json.loads(stored["steps_per_epoch"]),
            data=TypeAdapter(DataFingerprint).validate_json(stored["data"]),
            environment=TypeAdapter(dict[str, str]).validate_json(stored["environment"]),
        )


def read_tensor_file(path: Path) -> TensorFile:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16()
            tensors = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise DamagedFileError(path, f"not a readable safetensors file: {error}") from None
    expected = metadata.pop(_CHECKSUM_KEY, None) if _VERSION_KEY in metadata else None
    fails_checksum = expected is not None and expected != checksum(tensors, metadata)
    weights, state = {}, State()
    for name, values in tensors.items():
        # A layer may itself be called ema.
        kinds = (kind for kind in (MOMENTUM, SQUARES, AVERAGE) if name.startswith(f"{kind}."))
        if (kind := next(kinds, None)) and name.removeprefix(f"{kind}.") in tensors:
            state.setdefault(kind, {})[name.removeprefix(f"{kind}.")] = values
        elif not name.endswith(_IGNORED_SUFFIX):
            weights[name] = values
    return TensorFile(path, weights, state, metadata, fails_checksum)


def read_checkpoint(path: Path) -> TensorFile:
    """A file that a run wrote, in which anything amiss is therefore damage."""
    file = read_tensor_file(path)
    file.check_version()
    if file.fails_checksum:
        raise DamagedFileError(path, "its content does not match its checksum")
    try:
        file.snapshot()
    except InputError as error:
        raise DamagedFileError(path, str(error).removeprefix(f"{path}: ")) from None
    return file


def write_checkpoint(path: Path, snapshot: Snapshot, *, with_checksum: bool = True) -> None:
    tensors = snapshot.weights | {
        f"{kind}.{name}": values for kind, own in snapshot.state.items() for name, values in own.items()
    }
    metadata = {
        _VERSION_KEY: str(FORMAT_VERSION),
        "model": snapshot.network.source.encode(errors="replace").decode(),
        "layers": json.dumps(dump_layers(snapshot.network.layers)),
        "class_names": json.dumps(snapshot.class_names),
        "display_names": json.dumps(snapshot.display_names),
        "preprocessing": json.dumps(asdict(snapshot.network.preprocessing)),
        "recipe": json.dumps(snapshot.recipe.model_dump(mode="json")),
        "step": str(snapshot.step),
        "seen": json.dumps(snapshot.seen),
        "steps_per_epoch": json.dumps(snapshot.steps_per_epoch),
        "data": json.dumps(asdict(snapshot.data)),
        "environment": json.dumps(snapshot.environment),
    }
    float32 = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    if with_checksum:
        metadata[_CHECKSUM_KEY] = checksum(float32, metadata)
    publish(path, *encode(float32, metadata))
