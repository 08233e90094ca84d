"""A user's model as a call, and the operators that it runs as a program."""
