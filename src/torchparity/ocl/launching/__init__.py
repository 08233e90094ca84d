"""Planning and running kernels, and repeating a call that was recorded."""
