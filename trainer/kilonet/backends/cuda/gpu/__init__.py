"""Real GPUs: the home of CuPy, which is imported only when one is looked for."""
