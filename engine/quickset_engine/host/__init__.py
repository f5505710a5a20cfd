"""Several models under one memory limit: which are served, which are loaded, and who runs."""

from .encoder import EncoderModel, EncoderWork
from .finding import find_models
from .host import Host
from .language import LanguageModel
from .served import Job, ServedModel, Updates
