"""The augmentations: each one's recipe keys, its crop, and how it mixes images."""
