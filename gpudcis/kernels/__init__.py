"""Array primitives. Each module holds a CPU implementation and launches the CUDA kernels in its `.cu` file."""
