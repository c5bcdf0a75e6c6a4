"""The passes that turn a forward graph into a training step: fusion, backward, fixed point and memory planning."""
