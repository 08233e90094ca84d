"""`torchparity record`: saving the operator calls of a user's program."""
