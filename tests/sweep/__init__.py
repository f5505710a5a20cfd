"""Holds every family to transformers, on tiny random checkpoints. See docs/models.md.

`record` needs torch and not Quickset, and `compare` the reverse. They meet in `Recording`.
"""
