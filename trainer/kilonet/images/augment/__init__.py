"""The augmentations: each one's recipe keys, its crop, and its mixup and cutmix."""
