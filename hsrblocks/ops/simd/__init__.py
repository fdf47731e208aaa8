"""JIT decorators, the SIMD vector type and the primitives of the numba kernels. Importing a submodule imports numba."""
