"""Models that turn a text into a vector, or a query and a document into a score."""

from .checkpoint import EncoderCheckpoint
from .encoder import Encoder
from .kinds import Incomplete, kind_of
from .recipe import Kind
from .texts import Text
