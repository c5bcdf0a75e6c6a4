"""How a call to the simulated GPU fails."""


class SimulationError(Exception):
    """With the status that CUDA or NCCL returns for it. The message reaches CuPy as that status's description."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status
