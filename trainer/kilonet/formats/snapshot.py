"""Checkpoints and exports: safetensors files that hold all that is needed to rebuild their model.

docs/formats.md describes the layout. Any change to it takes a step in formats/migrations.py.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from pydantic import TypeAdapter

from kilonet.config.documents import Document
from kilonet.config.recipe import Precision, Recipe
from kilonet.errors import InputError, RecipeProblem
from kilonet.formats import migrations
from kilonet.formats.encoding import checksum, encode
from kilonet.formats.files import Pieces, write_atomically
from kilonet.formats.migrations import CHECKPOINT_VERSION, CHECKPOINT_VERSION_KEY, NewerFormatError
from kilonet.graph.ops import blur_weights
from kilonet.graph.ops.convolution import ConvFunction
from kilonet.graph.ops.loss_inputs import LogitsFunction
from kilonet.graph.tensor import HostArray, bfloat16
from kilonet.images.preprocessing import Preprocessing
from kilonet.layers.layer_list import LayerList
from kilonet.models.layer_lists import parse_layers
from kilonet.network.criterion import Criterion
from kilonet.network.network import Network
from kilonet.network.storing import dump_definition, parse_definition
from kilonet.optim.update import AVERAGE, MOMENTUM, SQUARES, State
from kilonet.user_code import UserFunction

# An export has such a tensor for each convolution that blurs, so that a network that does not rejects it.
BLUR_SUFFIX = ".blur_filter"
_CHECKSUM_KEY = "checksum"
# safetensors reads no header of more than 100 MB, and the tensors need some of it.
_MAX_METADATA_BYTES = 90_000_000
# PyTorch's batch norm keeps this counter, and nothing reads it unless its momentum is None.
_IGNORED_SUFFIX = ".num_batches_tracked"


class DamagedFileError(InputError):
    """A checkpoint or weights file is corrupt, or holds values that are not finite."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path}: {problem}")
        self.path = path


@dataclass(frozen=True)
class DataFingerprint:
    """Identifies a data set, whatever its path. An empty field is not known."""

    names_digest: str = ""  # of the training samples' names and labels
    content_digest: str = ""
    class_counts: tuple[int, ...] = ()
    validation_digest: str = ""
    held_out: str = ""  # which images a holdout set aside; docs/formats.md gives the encoding
    images: int = 0  # for training; with several labels, the class counts do not add up to it


class Score(NamedTuple):
    """The result of one validation. `top1`, `top5` and `map` are in percent."""

    images: int
    loss: float
    top1: float
    top5: float
    is_ema: bool = False
    map: float | None = None  # the mean average precision, of a multi-label model


@dataclass(frozen=True)
class Snapshot:
    """A whole model at one step, in host memory: the content of a checkpoint or an export.

    It is PyTorch's `state_dict` together with the network, recipe, class names and optimiser state, so nothing else is
    needed to predict or to resume. Tensors are float32, under PyTorch's names and in its layouts.
    """

    network: Network
    recipe: Recipe
    class_names: tuple[str, ...]
    weights: dict[str, HostArray]
    display_names: tuple[str, ...] = ()  # for people; empty if they are the class names, by which data is matched
    state: State = field(default_factory=dict)  # the optimiser's state and the EMA; empty in an export
    step: int = 0  # updates made
    steps_per_epoch: int | None = None  # None if it was never trained on a data set
    data: DataFingerprint = field(default_factory=DataFingerprint)
    environment: dict[str, str] = field(default_factory=dict)  # what bitwise identity depends on; empty if unknown
    # Images trained on, if imported weights brought that count: their batch may have differed. Stored as `seen`.
    images_counted: int | None = None
    score: Score | None = None  # the validation of exactly these weights
    problems: tuple[RecipeProblem, ...] = ()  # what rules out training by its recipe; never stored
    code: Mapping[str, UserFunction] = field(default_factory=dict)  # what the recipe names; empty in an export

    @property
    def shown_names(self) -> tuple[str, ...]:
        """The name to show for each class."""
        return self.display_names or self.class_names

    @property
    def description(self) -> str:
        """The step and validation score, in words."""
        if not (score := self.score):
            return f"step {self.step}, with no validation score"
        whose = f"the EMA at step {self.step}" if score.is_ema else f"step {self.step}"
        result = f"top-1 {score.top1:.2f}% and top-5 {score.top5:.2f}%"
        if score.map is not None:
            result = f"mAP {score.map:.2f}%"
        return f"{whose}, with {result} on {score.images:,} images"

    @property
    def precision(self) -> Precision:
        """The precision that continues its training. Earlier releases took `bf16` on the CPU to mean float32."""
        was_ignored = self.recipe.precision == "bf16" and self.environment.get("precision") != "bf16"
        return "auto" if was_ignored else self.recipe.precision

    @property
    def images_seen(self) -> int:
        return self.step * self.recipe.batch if self.images_counted is None else self.images_counted


@dataclass(frozen=True)
class TensorFile:
    """The content of any safetensors file as float32, with the weights apart from the training state."""

    path: Path
    weights: dict[str, HostArray]
    state: State
    metadata: dict[str, str]
    is_verified: bool  # it has a checksum, which matched
    blurs: bool  # it marks convolutions that blur their input; see BLUR_SUFFIX

    @property
    def has_model(self) -> bool:
        """Whether kilonet wrote the file, so that its metadata describes a model."""
        return CHECKPOINT_VERSION_KEY in self.metadata

    @cached_property
    def snapshot(self) -> Snapshot:
        """The model that the metadata describes. Raises DamagedFileError or NewerFormatError."""
        try:
            snapshot = self._decode()
            snapshot.network.check_weights(snapshot.weights, str(self.path))
        except NewerFormatError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            problem = f"its metadata is damaged ({type(error).__name__})"
            if isinstance(error, InputError):
                problem = str(error).removeprefix(f"{self.path}: ")
            if self.is_verified:
                detail = f" ({problem})" if isinstance(error, InputError) else ""
                raise NewerFormatError(f"{self.path}: is whole, but needs a newer kilonet{detail}") from None
            raise DamagedFileError(self.path, problem) from None
        return snapshot

    def _decode(self) -> Snapshot:
        stored = migrations.current_checkpoint(self.metadata, str(self.path))

        def parsed(key: str, kind: Any) -> Any:
            """Uses json, as pydantic's parser refuses the escapes that stand for a file name's non-UTF-8 bytes."""
            return TypeAdapter(kind).validate_python(json.loads(stored[key]))

        class_names, display_names = (parsed(key, tuple[str, ...]) for key in ("class_names", "display_names"))
        if unknown := json.loads(stored["preprocessing"]).keys() - {known.name for known in fields(Preprocessing)}:
            raise InputError(f"preprocessing: {min(unknown)[:40]}: unknown key")
        preprocessing = parsed("preprocessing", Preprocessing)
        document, graph = Document(str(self.path), None), json.loads(stored["graph"])
        if isinstance(graph, list):
            layers = LayerList(parse_layers(document, graph, ("layers",), as_stored=True))
            definition = layers.define(stored["model"], preprocessing.shape, len(class_names))
        else:
            definition = parse_definition(document, graph, ("graph",))
        recipe = stored_recipe(stored, self.path)
        if len(display_names) not in (0, len(class_names)) or definition.classes != len(class_names):
            raise ValueError("its names do not match its classes")
        loss = json.loads(stored["loss"])
        formula = None if loss is None else parse_definition(document, loss, ("loss",), first=LogitsFunction)
        criterion = Criterion(formula, teacher_checksum=parsed("teacher_checksum", str | None))
        network = Network(stored["model"], definition, preprocessing, recipe.freeze, criterion)
        untraced = f"{self.path}: does not hold its loss, {recipe.loss}; load its recipe, with this file as the weights"
        code = parsed("code", dict[str, dict[str, str]])
        return Snapshot(
            network=network,
            recipe=recipe,
            display_names=display_names,
            images_counted=parsed("seen", int | None),
            score=parsed("score", Score | None),
            class_names=class_names,
            weights=network.without_aliases(self.weights, str(self.path)),
            state=self.state,
            step=int(stored["step"]),
            steps_per_epoch=json.loads(stored["steps_per_epoch"]),
            data=parsed("data", DataFingerprint),
            environment=parsed("environment", dict[str, str]),
            problems=(RecipeProblem(untraced),) if recipe.has_own_loss and not formula else (),
            code={reference: UserFunction(reference, sources) for reference, sources in code.items()},
        )


def stored_recipe(metadata: Mapping[str, str], path: Path) -> Recipe:
    """The recipe in a checkpoint's metadata, upgraded to the current format."""
    keys = migrations.current_recipe(json.loads(metadata["recipe"]), str(path))
    return Document(str(path), None).check(Recipe, keys, ("recipe",))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens a safetensors file through a descriptor.

    safetensors reports no errno, by which a transient fault is recognised, and takes only names in UTF-8.
    """
    with path.open("rb") as file:
        file.read(1)
        with safetensors.safe_open(f"/proc/self/fd/{file.fileno()}", "numpy") as tensors:
            yield tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Reads the metadata from a file's header alone. Returns an empty dict if that cannot be read."""
    with suppress(OSError, safetensors.SafetensorError), _opened(path) as file:
        return dict(file.metadata() or {})
    return {}


def is_export(path: Path) -> bool:
    """Whether a file is one of kilonet's exports. A checkpoint is not, as it holds the optimiser's state."""
    metadata = read_metadata(path)
    # The checkpoints of version 1 had no checksum either.
    return metadata.get(CHECKPOINT_VERSION_KEY, "1") != "1" and _CHECKSUM_KEY not in metadata


def read_tensor_file(path: Path) -> TensorFile:
    """Reads a safetensors file. Refuses one that fails its checksum, or holds values that are not finite."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with _opened(path) as file:
            metadata, names = file.metadata() or {}, file.keys()
            # First, as a later version may have other number formats or another checksum.
            migrations.known_version(metadata.get(CHECKPOINT_VERSION_KEY, 1), CHECKPOINT_VERSION, str(path))
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16()
            with np.errstate(over="ignore"):
                tensors = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
    except (OSError, MemoryError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise DamagedFileError(path, f"not a readable safetensors file: {error}") from None
    expected = metadata.pop(_CHECKSUM_KEY, None) if CHECKPOINT_VERSION_KEY in metadata else None
    if expected is not None and expected != checksum(tensors, metadata):
        raise DamagedFileError(path, "its content does not match its checksum, so it has been damaged or edited")
    weights, state = {}, State()
    for name, values in tensors.items():
        # A layer may itself be called ema.
        kinds = (kind for kind in (MOMENTUM, SQUARES, AVERAGE) if name.startswith(f"{kind}."))
        if (kind := next(kinds, None)) and name.removeprefix(f"{kind}.") in tensors:
            state.setdefault(kind, {})[name.removeprefix(f"{kind}.")] = values
        elif not name.endswith((_IGNORED_SUFFIX, BLUR_SUFFIX)):
            weights[name] = values
    check_finite(weights, path)
    check_finite(state.get(AVERAGE, {}), path)
    blurs = any(name.endswith(BLUR_SUFFIX) for name in tensors)
    return TensorFile(path, weights, state, metadata, expected is not None, blurs)


def check_finite(weights: Mapping[str, HostArray], path: Path) -> None:
    if not_finite := next((name for name, values in weights.items() if not np.isfinite(values).all()), None):
        raise DamagedFileError(path, f"'{not_finite}' holds values that are not finite, as after a run that diverged")


def read_checkpoint(path: Path) -> Snapshot:
    return read_tensor_file(path).snapshot


def write_checkpoint(path: Path, snapshot: Snapshot) -> None:
    """Writes the weights, training state and metadata atomically, with a checksum."""
    state = {f"{kind}.{name}": values for kind, tensors in snapshot.state.items() for name, values in tensors.items()}
    tensors, metadata = _as_float32(snapshot.weights | state), _metadata(snapshot)
    write_atomically(path, *encode(tensors, metadata | {_CHECKSUM_KEY: checksum(tensors, metadata)}))


def check_storable(snapshot: Snapshot) -> None:
    """Raises InputError if the snapshot's checkpoint could be written but not read back."""
    metadata = _metadata(snapshot)
    try:
        if len(json.dumps(metadata)) > _MAX_METADATA_BYTES:
            raise ValueError(f"its class names and holdout take more than {_MAX_METADATA_BYTES:,} bytes")
        again = TensorFile(Path("the checkpoint"), {}, {}, metadata, is_verified=False, blurs=False)._decode()
        for key, value in _metadata(again).items():
            if value != metadata[key]:
                raise ValueError(f"its {key} would change")
    except (KeyError, TypeError, ValueError) as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"this run could not open its own checkpoints: {problem}") from None


def encoded_export(snapshot: Snapshot) -> Pieces:
    """The content of an exported safetensors file. It has no checksum, which other tools' edits would break."""
    definition = snapshot.network.definition
    blurring = (definition.nodes[index].module for index, conv in definition.indexed(ConvFunction) if conv.blur)
    filters = {name + BLUR_SUFFIX: blur_weights(1) for name in blurring}
    # PyTorch's strict loading wants a shared tensor under each of its names.
    shared = {alias: snapshot.weights[name] for alias, name in definition.aliases.items() if name in snapshot.weights}
    return encode(_as_float32(snapshot.weights | shared | filters), _metadata(replace(snapshot, code={})))


def _as_float32(tensors: Mapping[str, HostArray]) -> dict[str, HostArray]:
    return {name: np.asarray(values, np.float32, order="C") for name, values in tensors.items()}


def _metadata(snapshot: Snapshot) -> dict[str, str]:
    """The keys of a checkpoint's or export's metadata, with their values."""
    criterion = snapshot.network.criterion
    return {
        CHECKPOINT_VERSION_KEY: str(CHECKPOINT_VERSION),
        "model": snapshot.network.source.encode(errors="replace").decode(),
        "graph": json.dumps(dump_definition(snapshot.network.definition)),
        "loss": json.dumps(criterion.formula and dump_definition(criterion.formula)),
        "teacher_checksum": json.dumps(criterion.teacher_checksum),
        "code": json.dumps({reference: function.sources for reference, function in snapshot.code.items()}),
        "class_names": json.dumps(snapshot.class_names),
        "display_names": json.dumps(snapshot.display_names),
        "preprocessing": json.dumps(asdict(snapshot.network.preprocessing)),
        "recipe": json.dumps(snapshot.recipe.as_stored()),
        "step": str(snapshot.step),
        "score": json.dumps(snapshot.score and snapshot.score._asdict()),
        "seen": json.dumps(snapshot.images_counted),
        "steps_per_epoch": json.dumps(snapshot.steps_per_epoch),
        "data": json.dumps(asdict(snapshot.data)),
        "environment": json.dumps(snapshot.environment),
    }
