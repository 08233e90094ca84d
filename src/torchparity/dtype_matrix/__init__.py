"""Which combinations of dtypes an operator takes, on the CPU and on a target."""
