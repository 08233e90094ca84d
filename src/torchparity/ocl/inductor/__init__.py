"""Inductor's code generator for `ocl`. Everything here but `compiled` builds on Inductor's private classes."""
