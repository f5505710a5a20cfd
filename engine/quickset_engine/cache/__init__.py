"""What a model keeps of a sequence, while it runs and after it has finished."""

from .interface import Cache, Resumable, Subscriber, Tensors
