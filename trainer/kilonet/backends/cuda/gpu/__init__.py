"""Real GPUs. This is the only package that imports CuPy, and only once a GPU is looked for."""
