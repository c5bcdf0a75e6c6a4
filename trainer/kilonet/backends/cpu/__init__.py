"""The CPU backend: BLAS for the products, and compiled loops round them."""
