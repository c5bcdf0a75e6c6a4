"""The emulator's exception."""


class KernelError(RuntimeError):
    """A launch, a kernel or the order of work did what CUDA forbids or leaves undefined."""
