"""The engine's thread, and the way of a request to it and back."""
