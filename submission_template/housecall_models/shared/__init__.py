"""The OMOP feature library. It does not need PyTorch.

The build directory of every model except the starter gets a copy of this package.
"""
