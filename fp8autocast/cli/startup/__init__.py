"""`fp8autocast run` puts this folder on PYTHONPATH, so it must hold nothing else that could hide a module."""
