"""The kernels for an NVIDIA GPU. Only those that hold Triton code import Triton."""
