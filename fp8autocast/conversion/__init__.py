"""Turns a user's model into an FP8 one: choose layers, recognise what can fuse, apply, report."""
