"""Kernels in the gpu dialect, their way to cubins, and the matmuls that go to cuBLASLt."""
