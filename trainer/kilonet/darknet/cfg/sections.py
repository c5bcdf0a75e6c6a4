"""Converts each section of a cfg into one of kilonet's layers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from kilonet import layers as L
from kilonet.config.documents import Document, KeyPath
from kilonet.darknet.cfg.syntax import Options, quoted
from kilonet.errors import InputError, RecipeUse, suggestion

Keys = dict[str, Any]

_ALIASES = {
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "lrn": "normalization",
}
_DETECTORS = ("yolo", "gaussian_yolo", "region", "detection", "iseg", "reorg", "reorg3d", "reorg_old")
_OTHER_LAYERS = (
    *("rnn", "gru", "lstm", "crnn", "conv_lstm", "history", "local", "local_avgpool", "deconvolutional", "deconv"),
    *("l2norm", "logistic", "sam", "contrastive", "empty", "silence", "implicit_add", "implicit_mul"),
)
# Keys, most of them from forks, that would change what a layer computes.
_REFUSED_KEYS = {
    "xnor": "XNOR convolutions",
    "binary": "binary weights",
    "bin_output": "XNOR convolutions",
    "tree": "softmax trees",
    "spatial": "spatial softmaxes",
    "antialiasing": "antialiased layers",
    "maxpool_depth": "pools over the channels",
    "scale_wh": "scales for each pixel",
    "coordconv": "coordinate convolutions",
    "share_index": "shared weights",
    "weights_type": "weighted shortcuts",
    "onlyforward": "layers without a backward pass",
}
# Keys that change only training, with the use that they rule out.
_NOT_APPLIED = {
    "dontsave": ("leave a layer out of its files", RecipeUse.RUN),
    "clip": ("clamp the weights", RecipeUse.STEP),
    "dont_update": ("hold back one layer's update", RecipeUse.STEP),
    "burnin_update": ("hold back one layer's update", RecipeUse.STEP),
    "train_only_bn": ("train batch norm alone", RecipeUse.STEP),
    "dropblock": ("drop whole blocks", RecipeUse.STEP),
}
_NEUTRAL_WORDS = ("0", "none")


class FileKeys(NamedTuple):
    """The keys of a section that say how its layer is stored in the .weights file."""

    dontload: bool = False  # the file skips this layer
    dontloadscales: bool = False  # the file skips its batch norm's scale and statistics
    flipped: bool = False  # its weights are stored transposed
    numload: int = 0  # the file holds only this many filters; 0 means all


def kind_of(section: str) -> str | None:
    """A section's full name, such as "convolutional" for "conv", or None if kilonet has no such layer."""
    return kind if (kind := _ALIASES.get(section, section)) in _READERS else None


def layer_of(options: Options) -> tuple[L.Layer, FileKeys]:
    """Converts one section. Raises InputError for a layer or key that kilonet cannot compute."""
    if (kind := kind_of(options.name)) is None:
        raise InputError(f"{options.location}: {_refusal(options.name)}")
    for key, what in _REFUSED_KEYS.items():
        if key in options.given and (options.word(key, "0") not in _NEUTRAL_WORDS or key == "share_index"):
            raise options.error(key, f"{what} are not supported")
    layer_type, read = _READERS[kind]
    keys = read(options) | {"lr_scale": options.number("learning_rate", 1)}
    keys["stop_backward"] = options.is_set("stopbackward")
    file_keys = FileKeys(
        dontload=options.is_set("dontload"),
        dontloadscales=options.is_set("dontloadscales"),
        flipped=options.is_set("flipped"),
        numload=max(options.integer("numload", 0), 0),
    )
    if (updates := options.integer("stopbackward", 0)) > 1:
        problem = f"kilonet cannot stop the gradient for just {updates} updates"
        options.add_problem("stopbackward", f"{problem}, only for all with a value of 1", RecipeUse.STEP, accepted=0)
    for key in filter(options.is_set, _NOT_APPLIED):
        action, use = _NOT_APPLIED[key]
        options.add_problem(key, f"kilonet does not {action}", use, accepted=0)
    options.finish(unknown=RecipeUse.PREDICT)
    origins: dict[KeyPath, str] = {(key,): options.location_of(_DARKNET_KEYS.get(key, key)) for key in keys}
    return Document(options.location, None, origins).check(layer_type, keys), file_keys


def _refusal(kind: str) -> str:
    if kind in _DETECTORS:
        return f"[{kind}] belongs to a detector, and kilonet runs classifiers only"
    if kind in _OTHER_LAYERS:
        return f"[{kind}] layers are not supported"
    if kind in ("net", "network"):
        return "[net] should be the first section, and no other"
    return f"the section {quoted(kind)} is not known; {suggestion(kind[:40], _READERS)}"


def _stride(options: Options) -> int:
    stride = options.integer("stride", 1)
    stride_x, stride_y = (options.integer(key, stride) for key in ("stride_x", "stride_y"))
    if stride_x != stride_y:
        raise options.error("stride_x", "strides that differ between the axes are not supported")
    return stride_x


def _weighted(options: Options) -> Keys:
    return {"batch_norm": options.is_set("batch_normalize"), "activation": options.word("activation", "logistic")}


def _convolutional(options: Options) -> Keys:
    if options.is_set("dilation", 1):
        raise options.error("dilation", "dilated convolutions are not supported")
    size, padding = options.integer("size", 1), options.integer("padding", 0)
    return _weighted(options) | {
        "filters": options.integer("filters", 1),
        "size": size,
        "stride": _stride(options),
        "padding": max(size, 0) // 2 if options.is_set("pad") else padding,
        "groups": options.integer("groups", 1),
    }


def _connected(options: Options) -> Keys:
    return _weighted(options) | {"outputs": options.integer("output", 1), "weight_init": L.Uniform(gain=math.sqrt(2))}


def _maxpool(options: Options) -> Keys:
    """The keys of a [maxpool]. Darknet's padding is the total for an axis."""
    stride = _stride(options)
    size = options.integer("size", stride)
    padding, extra = divmod(options.integer("padding", size - 1), 2)
    return {"size": size, "stride": stride, "padding": padding, "extra_padding": extra}


def _crop(options: Options) -> Keys:
    for key, neutral in (("angle", 0), ("saturation", 1), ("exposure", 1), ("shift", 0)):
        if options.is_set(key, neutral):
            options.add_problem(key, "kilonet's [crop] only cuts and mirrors", RecipeUse.RUN, accepted=neutral)
    sides = {side: options.integer(f"crop_{side}", 1) for side in ("height", "width")}
    return sides | {"flip": options.is_set("flip"), "adjust": not options.is_set("noadjust")}


def _from(options: Options) -> Keys:
    source, *others = options.integers("from")
    if others:
        raise options.error("from", "several sources are not supported")
    return {"from": source} | _activation(options)


def _shortcut(options: Options) -> Keys:
    return _from(options) | {"alpha": options.number("alpha", 1), "beta": options.number("beta", 1), "uneven": True}


def _route(options: Options) -> Keys:
    parts = {"groups": options.integer("groups", 1), "group_id": options.integer("group_id", 0)}
    return {"layers": options.integers("layers")} | parts


def _normalization(options: Options) -> Keys:
    constants = {key: options.number(key, default) for key, default in (("alpha", 1e-4), ("beta", 0.75), ("kappa", 1))}
    return constants | {"size": options.integer("size", 5)}


def _activation(options: Options) -> Keys:
    return {"activation": options.word("activation", "linear")}


def _upsample(options: Options) -> Keys:
    return {"stride": options.integer("stride", 2), "scale": options.number("scale", 1)}


def _softmax(options: Options) -> Keys:
    options.ignore(["noloss"])  # it only hands the same gradient on to a [cost]
    return {"groups": options.integer("groups", 1), "temperature": options.number("temperature", 1)}


def _cost(options: Options) -> Keys:
    if (kind := options.word("type", "sse")) not in ("sse", "masked"):
        raise options.error("type", f"the cost {quoted(kind)} is not supported; sse and masked are")
    if options.is_set("scale", 1):
        options.add_problem("scale", "kilonet does not scale the cost", RecipeUse.STEP, accepted=1)
    return {}


_READERS: dict[str, tuple[type[L.Layer], Callable[[Options], Keys]]] = {
    "activation": (L.Activation, _activation),
    "avgpool": (L.AvgPool, lambda options: {}),
    "batchnorm": (L.BatchNorm, lambda options: {}),
    "connected": (L.Connected, _connected),
    "convolutional": (L.Convolution, _convolutional),
    "cost": (L.Cost, _cost),
    "crop": (L.Crop, _crop),
    "dropout": (L.Dropout, lambda options: {"probability": options.number("probability", 0.5)}),
    "maxpool": (L.MaxPool, _maxpool),
    "normalization": (L.LocalResponseNorm, _normalization),
    "route": (L.Route, _route),
    "scale_channels": (L.ScaleChannels, _from),
    "shortcut": (L.Shortcut, _shortcut),
    "softmax": (L.Softmax, _softmax),
    "upsample": (L.Upsample, _upsample),
}
_DARKNET_KEYS = {"outputs": "output", "height": "crop_height", "width": "crop_width", "lr_scale": "learning_rate"}
