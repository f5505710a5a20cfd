"""What a model keeps of a sequence, while it runs and after it has finished."""
