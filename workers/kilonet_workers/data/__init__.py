"""Data sets: finding their splits, indexing them, assigning samples to ranks, and loading batches.

`discovery.open_data_set` is the entry point. It returns a `Split` for training and one for validation, each of which is
an index of where every image's bytes are. `forms/` has a reader for each layout on disk, `sampling.py` plays the part
of PyTorch's DistributedSampler, and `loading/` that of its DataLoader.
"""
