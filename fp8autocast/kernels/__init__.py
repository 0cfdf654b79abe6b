"""The ops: a CUDA kernel, a plain-torch reference and a fake for each."""
