"""The autograd functions: which operands are cast, which are held for backward, and the three GEMMs."""
