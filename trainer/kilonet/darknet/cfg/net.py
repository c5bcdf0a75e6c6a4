"""Converts a cfg's [net] section into recipe keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kilonet.config.sources import COMMAND_LINE, Author, Source, from_command_line
from kilonet.darknet.cfg.parser import Cfg, read_cfg
from kilonet.darknet.cfg.syntax import Options
from kilonet.errors import InputError, RecipeUse

# Darknet's key: (the recipe's key, Darknet's default). An int default marks a whole number.
NUMBERS: dict[str, tuple[str, int | float]] = {
    "learning_rate": ("optimizer.lr", 0.001),
    "momentum": ("optimizer.momentum", 0.9),
    "decay": ("optimizer.weight_decay", 0.0001),
    "burn_in": ("schedule.burn_in", 0),
    "power": ("schedule.power", 4.0),
    "step": ("schedule.step", 1),
    "scale": ("schedule.scale", 1.0),
    "gamma": ("schedule.gamma", 1.0),
    "sgdr_mult": ("schedule.cycle_factor", 2),
    "angle": ("augment.angle", 0.0),
    "aspect": ("augment.aspect", 1.0),
    "hue": ("augment.hue", 0.0),
    "saturation": ("augment.saturation", 1.0),
    "exposure": ("augment.exposure", 1.0),
}
# The keys for which 0 means none, or a default that other keys decide.
COUNTS = {
    "max_batches": "max_batches",
    "sgdr_cycle": "schedule.cycle",
    "min_crop": "augment.min_crop",
    "max_crop": "augment.max_crop",
}
MIXES = ("cutmix", "mixup")
ADAM = {"b1": 0.9, "b2": 0.999, "eps": 1e-7}
_NOT_APPLIED = {
    "mosaic": ("join four images into one", RecipeUse.RUN),
    "blur": ("blur training images", RecipeUse.RUN),
    "gaussian_noise": ("add noise to training images", RecipeUse.RUN),
    "random": ("draw the image size at random", RecipeUse.RUN),
    "clip": ("clamp the weights", RecipeUse.STEP),
}
_UNUSED_BY_CLASSIFIERS = ("center", "inputs", "mosaic_bound", "letter_box")
_OTHERS = (
    *("batch", "subdivisions", "height", "width", "channels", "policy", "steps", "scales", "learning_rate_min"),
    *("flip", "min_ratio", "max_ratio", "label_smooth_eps", "adam"),
)
NET_KEYS = frozenset((*MIXES, *ADAM, *NUMBERS, *COUNTS, *_NOT_APPLIED, *_OTHERS))


class NetRecipe:
    """A [net] section as three sources of recipe keys: Darknet's defaults, the file and the command line."""

    def __init__(self, net: Options, name: str, recipe_overrides: Sequence[tuple[str, str]]) -> None:
        self._net, self._recipe_overrides = net, recipe_overrides
        self._defaults, self._file, self._command_line = (
            Source(name, author, {}) for author in (Author.FORMAT, Author.USER, Author.USER)
        )
        self._file.keys["model"] = str(Path(name).resolve())
        for key in ("interpolation", "statistics_momentum", "schedule.name", "augment.name"):
            self._set(key, "darknet")
        self._set("mean", 0)
        self._set("std", 1)
        for darknet_key, (key, default) in NUMBERS.items():
            value = net.integer(darknet_key, default) if isinstance(default, int) else net.number(darknet_key, default)
            self._set(key, value, darknet_key)
        for darknet_key, key in COUNTS.items():
            self._set(key, net.integer(darknet_key, 0) or None, darknet_key)
        self._set_image()
        self._set_batch()
        self._set_policy()
        self._set_adam()
        for key in filter(net.is_set, MIXES):
            self._set(f"augment.{key}", 1, key)
            self._set("augment.mix_probability", 0.5)
        for key in filter(net.is_set, _NOT_APPLIED):
            action, use = _NOT_APPLIED[key]
            net.add_problem(key, f"kilonet does not {action}", use, accepted=0)
        if net.is_set("time_steps", 1):
            raise net.error("time_steps", "recurrent networks are not supported")
        net.ignore((*NET_KEYS, *_UNUSED_BY_CLASSIFIERS))
        net.finish(unknown=RecipeUse.STEP)

    def sources(self) -> list[Source]:
        return [self._defaults, self._file, from_command_line(self._recipe_overrides, self._command_line.keys)]

    @property
    def needs_class_count(self) -> bool:
        """Whether `sources` is incomplete until `set_class_count` has been called."""
        return self._net.is_set("label_smooth_eps")

    def set_class_count(self, classes: int | None) -> None:
        """Converts the label smoothing, which Darknet spreads over the other classes and PyTorch over all."""
        classes = max(classes or 2, 2)
        smoothing = self._net.number("label_smooth_eps", 0) * classes / (classes - 1)
        self._set("label_smoothing", smoothing, "label_smooth_eps")

    def _set(self, key: str, value: Any, *darknet_keys: str) -> None:
        """Sets a recipe key in the source that the `darknet_keys` behind it came from, and records their line."""
        locations = [self._net.given[name].location for name in darknet_keys if name in self._net.given]
        if COMMAND_LINE in locations:
            source = self._command_line
        elif locations:
            source = self._file
        else:
            source = self._defaults
        source.keys[key] = value
        source.origins[tuple(key.split("."))] = locations[0] if locations else self._net.location

    def _set_image(self) -> None:
        net = self._net
        height, width, channels = sides = [net.integer(key, 0) for key in ("height", "width", "channels")]
        if not all(sides):
            raise InputError(f"{net.location}: [net] needs a height, a width and channels, as it takes images")
        self._set("image_size", height, "height", "width")
        self._set("image_width", None if width == height else width, "width", "height")
        self._set("channels", channels, "channels")
        self._set("augment.flip", bool(net.integer("flip", 1)), "flip")
        for bound in ("min", "max"):
            if ratio := net.number(f"{bound}_ratio", 0):
                self._set(f"augment.{bound}_crop", int(ratio * width), f"{bound}_ratio")
        # kilonet's export adds these keys, which Darknet ignores.
        self._set("interpolation", net.word("interpolation", "darknet"), "interpolation")
        self._set("val_resize", net.integer("val_resize", 0) or None, "val_resize")
        self._set("decoding", net.word("decoding", "viewer"), "decoding")
        self._set("val_stretch", net.is_set("val_stretch"), "val_stretch")

    def _set_batch(self) -> None:
        net = self._net
        batch, subdivisions = counts = [net.integer(key, 1) for key in ("batch", "subdivisions")]
        if min(counts) < 1:
            raise net.error("batch" if batch < 1 else "subdivisions", "should be at least 1")
        if batch == 1 and net.location_of("batch") != COMMAND_LINE:
            problem = "1 is for testing, as each update would see one image; give, say, batch=128 subdivisions=4"
            net.add_problem("batch", problem, RecipeUse.RUN)
        micro_batches = min(subdivisions, batch)
        if batch % subdivisions:
            problem = f"{subdivisions} does not divide the batch of {batch}; give one that does, such as subdivisions=1"
            net.add_problem("subdivisions", problem, RecipeUse.RUN)
        self._set("batch", batch // micro_batches * micro_batches, "batch", "subdivisions")
        self._set("micro_batch", batch // micro_batches, "batch", "subdivisions")

    def _set_policy(self) -> None:
        net = self._net
        self._set("schedule.policy", policy := net.word("policy", "constant"), "policy")
        if "learning_rate_min" in net.given:
            self._set("schedule.min_lr", net.number("learning_rate_min", 0), "learning_rate_min")
        if policy == "steps" or "steps" in net.given or "scales" in net.given:
            steps, scales = net.integers("steps"), net.numbers("scales")
            if len(scales) < len(steps):
                raise net.error("scales", f"has {len(scales)} values for {len(steps)} steps")
            if len(scales) > len(steps):
                net.add_problem(
                    "scales", f"has {len(scales)} values for {len(steps)} steps; give one for each", RecipeUse.RUN
                )
            self._set("schedule.steps", steps, "steps")
            self._set("schedule.scales", scales[: len(steps)], "scales")

    def _set_adam(self) -> None:
        """Converts adam=1 and its keys.

        Darknet's Adam decays every tensor, adds `eps` to the batch's summed gradient, and ignores `momentum`.
        """
        net = self._net
        first, second, epsilon = (net.number(key, default) for key, default in ADAM.items())
        if not net.is_set("adam"):
            for key, default in ADAM.items():
                if net.is_set(key, default):
                    net.add_problem(key, "has no effect without adam=1", RecipeUse.STEP, accepted=default)
            return
        self._file.keys.pop("optimizer.momentum", None)
        self._set("optimizer.name", "adam", "adam")
        self._set("optimizer.decay_all", True)
        self._set("optimizer.betas", [first, second], "b1", "b2")
        self._set("optimizer.epsilon", epsilon / net.integer("batch", 1), "eps")


def read_cfg_as_recipe(
    name: str, overrides: Sequence[tuple[str, str]], layer_overrides: Mapping[str, str]
) -> tuple[Cfg, NetRecipe]:
    """Reads a cfg that stands for a whole recipe, with the command line's overrides.

    An override of one of Darknet's keys changes the [net] section before that is converted. The rest are recipe keys.
    """
    # To Darknet, max_batches=0 means no limit.
    overrides = [(key, "none" if (key, text) == ("max_batches", "0") else text) for key, text in overrides]
    net_overrides = {key: text for key, text in overrides if key in NET_KEYS - {"max_batches"}}
    recipe_overrides = [(key, text) for key, text in overrides if key not in net_overrides]
    cfg = read_cfg(Path(name), {**net_overrides, **layer_overrides})
    return cfg, NetRecipe(cfg.net, name, recipe_overrides)
