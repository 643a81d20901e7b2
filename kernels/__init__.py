"""CUDA sources, which are compiled at run time."""
