"""Finds, downloads and reads checkpoints. Nothing here builds a model or reads a weight."""

from .checkpoint import Checkpoint
