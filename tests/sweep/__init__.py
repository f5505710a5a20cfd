"""Holds every family to transformers, on tiny random checkpoints. docs/models.md says how to run it.

`record` needs torch and not Quickset, and `compare` the reverse. They meet in `Recording`.
"""
