"""Models that turn a text into a vector, or a query and a document into a score."""

from .checkpoint import EncoderCheckpoint
from .encoder import Encoder
from .recipe import Kind, kind_of
from .texts import Text
