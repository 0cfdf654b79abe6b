"""Each op in plain torch, with the CUDA binding's signature. This is also the CPU back end."""
