"""The same three kernels on `mma`, for every GPU from Ampere on."""
