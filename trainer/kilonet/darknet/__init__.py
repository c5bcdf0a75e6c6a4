"""Everything that is particular to Darknet, in three levels.

`recipe` has the schedule, augmentation and crops that a recipe can select. `cfg` parses a .cfg into layers and recipe
keys. `files` reads and writes .weights and .data files.
"""
