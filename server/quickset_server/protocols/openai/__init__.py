"""The OpenAI protocol, as a translation to a `Chat` and from its events."""
