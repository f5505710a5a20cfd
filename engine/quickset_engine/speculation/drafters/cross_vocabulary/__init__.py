"""Drafts with a model whose vocabulary is not the target's."""
