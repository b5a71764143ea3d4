"""What only a GPU needs. On the CPU, `upload` hands a tensor back as it is.

`programs` alone imports Triton, and is itself imported at its first use.
"""
