"""Captures a module's forward and backward as CUDA graphs, and replays them. Start with cache.py."""
