"""The generator of pointwise, reducing and scanning kernels, for eager operators and for Inductor alike."""
