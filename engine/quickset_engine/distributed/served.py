"""The one model that rank 0 serves."""

import sys

from ..errors import one_line
from ..host import LanguageModel
from ..loading import catalog
from ..loading.loaded import LoadedModel
from ..options import Options
from .leader import Leader
from .link import WATCH_EVERY_S
from .split_model import PipelineModel


class ServedPipeline(LanguageModel):
    """Its plan needs every rank's memory, so the ranks plan and load together.

    The host's thread makes every trip, from the first to the last.
    """

    can_unload = False
    tend_every_s = WATCH_EVERY_S

    def __init__(self, leader: Leader, source: str, options: Options, stall_s: float) -> None:
        found = catalog.find(source)
        super().__init__(found.name, source, found.path, "language", options)
        self._leader, self._stall_s = leader, stall_s

    def plan(self) -> None:
        pass

    def _load_weights(self) -> LoadedModel:
        return PipelineModel(self._leader, self.source, self.options)

    def load(self) -> None:
        try:
            super().load()
            self._leader.watch(self._stall_s)
        except Exception as error:  # the other ranks end with the same cause
            self._leader.close(one_line(error))
            raise

    def tend(self) -> None:
        self._leader.keep_alive()

    def unload(self) -> None:
        super().unload()
        self._leader.close("rank 0's engine has stopped" if sys.exception() else None)
