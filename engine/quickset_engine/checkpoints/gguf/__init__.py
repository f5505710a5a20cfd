"""Checkpoints in GGUF, as llama.cpp, Ollama and LM Studio keep them."""
