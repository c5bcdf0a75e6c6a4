"""The CUDA backend: kernels, their launchers, and two devices that run them (a GPU and a host emulator).

Start at backend.py. For each op, launchers/ builds the `Launch` descriptions of kernels in kernels/*.cu. A `Device`
(gpu/ or emulator/) compiles those kernels and queues the launches on its streams.
"""
