"""The flags that the ranks sync after each step, so that all of them save or stop at the same point."""

from dataclasses import dataclass

import numpy as np

from kilonet_workers.distributed.comm.base import Communicator


@dataclass
class Flags:
    """What one rank has seen since the last sync. After `synced`, each field is the sum over all ranks."""

    signalled: int = 0
    new_bad_images: int = 0
    data_wait_us: int = 0
    # Only rank 0 can see these.
    stop_requested: int = 0
    checkpoint_due: int = 0
    restart_checkpoint_due: int = 0
    save_failed: int = 0

    def synced(self, comm: Communicator) -> "Flags":
        """Allreduces the flags. All ranks call this together."""
        values = np.array(list(vars(self).values()), np.int64)
        comm.allreduce(values)
        return Flags(**dict(zip(vars(self), values.tolist(), strict=True)))
