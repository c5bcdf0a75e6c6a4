"""torchvision's transforms as `augment.custom`."""

import numpy as np
import torch
from torchvision import transforms

from kilonet.images.custom import CustomAugmentation
from kilonet.user_code import handed

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def test_pytorchs_generator_is_keyed_to_the_sample_and_then_restored():
    augmentation = CustomAugmentation(handed(lambda image, rng: transforms.RandomPerspective(p=1)(image)))
    results = []
    for seed, key in ((0, 5), (1, 5), (0, 6)):
        before = torch.manual_seed(seed).get_state()
        results.append(augmentation(PIXELS, "", key))
        assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])
