"""Registers keyframes and photos into surfaces, links the views of each crack, and compares inspections."""
