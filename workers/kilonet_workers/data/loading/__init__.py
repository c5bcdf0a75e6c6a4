"""Loader processes, which read and decode batches as the workers of PyTorch's DataLoader do."""
