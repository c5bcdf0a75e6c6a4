"""Python runs this at its start, if the folder is on PYTHONPATH. A process that never imports CuPy pays nothing."""

import sys
from pathlib import Path


class InstallBeforeCupy:
    """An import hook that finds nothing itself."""

    def find_spec(self, name, path=None, target=None):
        if name == "cupy":
            sys.path.append(str(Path(__file__).parents[3]))
            from tests.simulated_gpu.installation import install

            install()


sys.meta_path.insert(0, InstallBeforeCupy())
