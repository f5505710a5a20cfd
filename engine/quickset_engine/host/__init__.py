"""Several models under one memory limit: which are served, which are loaded, and who runs."""

from .encoder import EncoderModel, EncoderWork
from .finding import Finder
from .host import Host
from .language import LanguageModel
from .served import Job, ServedModel, Updates
from .settings import ModelSettings, Offers
