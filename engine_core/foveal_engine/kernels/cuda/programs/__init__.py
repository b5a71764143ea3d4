"""The Triton kernels. Each file's namesake in the folder above launches them.

Triton's blocks are powers of two, so every size is padded and masked. A masked load reads nothing, which is
what keeps a NaN in an unwritten or foreign slot out of the result.

The tables lie at any offset in one buffer, and steps have any size. Neither must cause another compilation,
so such arguments are not specialized.
"""
