"""Anthropic's Messages protocol, as a translation to a `Chat` and from its events."""
