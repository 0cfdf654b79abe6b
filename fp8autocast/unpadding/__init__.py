"""Runs a decoder of transformers on one packed row of its real tokens, with variable-length attention."""
