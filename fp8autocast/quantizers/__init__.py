"""Quantisers: each turns a matrix into FP8 by one rule. A recipe names one for each operand of a linear layer."""
