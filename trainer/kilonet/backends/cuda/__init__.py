"""The CUDA backend: our kernels, their launchers, and two devices that run them, a GPU and a host emulator."""
