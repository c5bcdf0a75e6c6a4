"""The forms in which a data set lies on a disk, and how each is indexed."""
