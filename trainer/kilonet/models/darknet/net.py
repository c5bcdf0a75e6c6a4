"""A cfg's [net] section as a recipe."""

from typing import Any

from kilonet.config.documents import Document, KeyPath
from kilonet.errors import InputError
from kilonet.models.darknet.syntax import Options

# Darknet's key: (ours, Darknet's default). An int default marks a whole number.
NUMBERS: dict[str, tuple[str, int | float]] = {
    "learning_rate": ("optimizer.lr", 0.001),
    "momentum": ("optimizer.momentum", 0.9),
    "decay": ("optimizer.weight_decay", 0.0001),
    "burn_in": ("schedule.burn_in", 0),
    "power": ("schedule.power", 4.0),
    "step": ("schedule.step", 1),
    "scale": ("schedule.scale", 1.0),
    "gamma": ("schedule.gamma", 1.0),
    "learning_rate_min": ("schedule.min_lr", 0.00001),
    "sgdr_mult": ("schedule.cycle_factor", 2),
    "angle": ("augment.angle", 0.0),
    "aspect": ("augment.aspect", 1.0),
    "hue": ("augment.hue", 0.0),
    "saturation": ("augment.saturation", 1.0),
    "exposure": ("augment.exposure", 1.0),
}
# Those for which 0 means none, or a default that other keys decide.
COUNTS = {
    "max_batches": "max_batches",
    "sgdr_cycle": "schedule.cycle",
    "min_crop": "augment.min_crop",
    "max_crop": "augment.max_crop",
}
_NOT_APPLIED = ("mosaic", "blur", "gaussian_noise", "random", "adam", "clip")
_WITHOUT_EFFECT = ("center", "inputs", "b1", "b2", "eps", "mosaic_bound", "letter_box")
_OTHERS = ("batch", "subdivisions", "height", "width", "channels", "policy", "steps", "scales", "flip")
MIXES = ("cutmix", "mixup")
NET_KEYS = frozenset((*MIXES, *NUMBERS, *COUNTS, *_NOT_APPLIED, *_OTHERS, "min_ratio", "max_ratio", "label_smooth_eps"))


class _Recipe:
    """Its keys remember the lines that they came from."""

    def __init__(self, net: Options, name: str) -> None:
        self.net, self.document = net, Document(name, {})

    def set(self, key: str, value: Any, darknet_key: str = "") -> None:
        path: KeyPath = tuple(key.split("."))
        section = self.document.content.setdefault(path[0], {}) if len(path) > 1 else self.document.content
        section[path[-1]] = value
        self.document.origins[path] = self.net.place_of(darknet_key)


def recipe_of(net: Options, name: str) -> Document:
    """Without `model`, and without `label_smoothing`, which depends on the number of classes."""
    recipe = _Recipe(net, name)
    for key in ("interpolation", "statistics_momentum", "schedule.name", "augment.name"):
        recipe.set(key, "darknet")
    recipe.set("mean", [0, 0, 0])
    recipe.set("std", [1, 1, 1])
    for darknet_key, (key, default) in NUMBERS.items():
        value = net.integer(darknet_key, default) if isinstance(default, int) else net.number(darknet_key, default)
        recipe.set(key, value, darknet_key)
    for darknet_key, key in COUNTS.items():
        recipe.set(key, net.integer(darknet_key, 0) or None, darknet_key)
    _set_image(recipe, net)
    _set_batch(recipe, net)
    _set_policy(recipe, net)
    for key in filter(net.is_set, MIXES):
        recipe.set(f"augment.{key}", 1, key)
        recipe.set("augment.mix_probability", 0.5)
    for key in filter(net.is_set, _NOT_APPLIED):
        net.warn(key, "is not applied" + ": training uses SGD" * (key == "adam"))
    if net.is_set("time_steps", 1):
        raise net.error("time_steps", "recurrent networks are not supported")
    net.pass_over((*NET_KEYS, *_WITHOUT_EFFECT))
    net.warn_of_unknown_keys()
    return recipe.document


def _set_image(recipe: _Recipe, net: Options) -> None:
    height, width, channels = sides = [net.integer(key, 0) for key in ("height", "width", "channels")]
    if not all(sides):
        raise InputError(f"{net.place}: [net] needs a height, a width and channels, as it takes images")
    recipe.set("image_size", height, "height")
    recipe.set("image_width", None if width == height else width, "width")
    recipe.set("channels", channels, "channels")
    recipe.set("augment.flip", bool(net.integer("flip", 1)), "flip")
    for bound in ("min", "max"):
        if ratio := net.number(f"{bound}_ratio", 0):
            recipe.set(f"augment.{bound}_crop", int(ratio * width), f"{bound}_ratio")


def _set_batch(recipe: _Recipe, net: Options) -> None:
    batch, subdivisions = counts = [net.integer(key, 1) for key in ("batch", "subdivisions")]
    if min(counts) < 1:
        raise net.error("batch" if batch < 1 else "subdivisions", "should be at least 1")
    passes = min(subdivisions, batch)
    if batch % subdivisions:
        net.warn("subdivisions", f"does not divide batch, so an update is {passes} x {batch // passes} images")
    recipe.set("batch", batch // passes * passes, "batch")
    recipe.set("micro_batch", batch // passes, "batch")


def _set_policy(recipe: _Recipe, net: Options) -> None:
    recipe.set("schedule.policy", policy := net.word("policy", "constant"), "policy")
    if policy == "steps":
        steps, scales = net.integers("steps"), net.numbers("scales")
        if len(scales) < len(steps):
            raise net.error("scales", f"has {len(scales)} values for {len(steps)} steps")
        recipe.set("schedule.steps", steps, "steps")
        recipe.set("schedule.scales", scales[: len(steps)], "scales")
