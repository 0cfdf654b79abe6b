"""How a model's training calls run: without padding, as CUDA graphs, and recomputing only what does not fit."""
