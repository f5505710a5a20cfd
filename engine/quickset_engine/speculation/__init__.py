"""Guessing ahead: drafters offer, the builder merges, and the budget sizes the tree."""
