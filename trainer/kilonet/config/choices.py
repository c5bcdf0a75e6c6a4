"""What a recipe can select by name: its optimisers, schedules, augmentations and validation crops.

A new schedule or augmentation is registered here, and a new optimiser in `AnyOptimizer`.
"""

from typing import get_args

from kilonet.config.section import Section
from kilonet.darknet.recipe.augment import DarknetAugment
from kilonet.darknet.recipe.crops import CentreFrame
from kilonet.darknet.recipe.schedule import DarknetSchedule
from kilonet.images.augment.resized_crop import ResizedCrop
from kilonet.images.preprocessing import Preprocessing
from kilonet.images.transforms import CentreCrop, ValidationCrop
from kilonet.optim import schedules
from kilonet.optim.optimizers import AnyOptimizer

AnySchedule = (
    schedules.CosineSchedule
    | schedules.ConstantSchedule
    | schedules.StepSchedule
    | schedules.ExponentialSchedule
    | schedules.PolynomialSchedule
    | schedules.TriangularSchedule
    | DarknetSchedule
)
AnyAugment = ResizedCrop | DarknetAugment

# The sections whose `name` chooses their class. The first class of each is the default.
KINDS: dict[str, dict[str, type[Section]]] = {
    section: {kind.model_fields["name"].default: kind for kind in get_args(union)}
    for section, union in (("optimizer", AnyOptimizer), ("schedule", AnySchedule), ("augment", AnyAugment))
}
# What a name means as `statistics_momentum`: the fraction of a running statistic that each micro-batch keeps.
NAMED_STATISTICS_DECAYS = {"darknet": 0.99}


def validation_crop(preprocessing: Preprocessing) -> ValidationCrop:
    """The crop that prepares images for validation and prediction, as `preprocessing` describes it."""
    if preprocessing.resizing.crops_first:
        return CentreFrame(preprocessing)
    is_bicubic = preprocessing.interpolation == "bicubic"
    return CentreCrop(preprocessing.image_size, preprocessing.resize, is_bicubic, preprocessing.decoding)
