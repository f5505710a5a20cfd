"""One model on several machines: a pipeline of layers over `mx.distributed`."""

from .following import follow
from .leader import Leader
from .link import Link, RingError, is_launched, join
from .split_model import SplitModel

__all__ = ["Leader", "Link", "RingError", "SplitModel", "follow", "is_launched", "join"]
