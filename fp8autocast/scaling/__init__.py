"""Scaling state: its flat storage, its per-layer views, its update and its reduction."""
