"""What kernels are built from that multiply on every GPU from Ampere on: `cp.async`, `ldmatrix` and `mma`.

All generations get the same instructions, so a test on one of them runs the code of the others.
"""
