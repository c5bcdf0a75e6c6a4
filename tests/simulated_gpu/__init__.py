"""A simulated GPU under the real CuPy and NVRTC, for the tests. docs/testing.md says what it can and cannot show."""
