"""What a recipe selects by the name `darknet`: its learning-rate schedule, its augmentation and its crops."""
