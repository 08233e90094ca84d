"""The operators of neural networks: layers, losses and optimisers."""
