"""The exception by which a call to the simulated GPU fails."""


class SimulationError(Exception):
    """A failed call, with the status that CUDA or NCCL returns for it. CuPy shows the message as its description."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status
