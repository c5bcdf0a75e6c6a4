"""For each op, the launches that run it. Tuples of arguments follow the structs in the `.cu` files, field by field."""

from kilonet.backends.cuda.launchers import by_channel, convolution, elementwise, loss, neighbourhoods, update  # noqa: F401
from kilonet.backends.cuda.launchers.base import Launcher, launches

__all__ = ["Launcher", "launches"]
