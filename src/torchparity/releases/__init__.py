"""Other versions of torch: in another interpreter, and in the environments that `bisect` builds."""
