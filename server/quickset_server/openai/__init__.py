"""The OpenAI protocol, as a translation to and from the engine's requests and updates."""
