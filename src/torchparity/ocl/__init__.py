"""Importing this registers `ocl`, a PyTorch device over OpenCL, and the module `torch.ocl`.

It has no public names of its own. The OpenCL runtime starts at the first use of the device.
"""

from torchparity.ocl.registration import register as _register

__all__: list[str] = []

_register()
