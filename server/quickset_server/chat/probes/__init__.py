"""A chat template is a program. These find out what it does by putting conversations through it."""

from .profile import ChatProfile
