"""The one model that rank 0 serves."""

from ..host import LanguageModel
from ..loading import catalog
from ..loading.loaded import LoadedModel
from ..options import Options
from .leader import Leader
from .split_model import PipelineModel


class ServedPipeline(LanguageModel):
    """Its plan needs every rank's memory, so the ranks plan and load together."""

    def __init__(self, leader: Leader, source: str, options: Options, stall_s: float) -> None:
        found = catalog.find(source)
        super().__init__(found.name, source, found.folder, "language", options)
        self._leader, self._stall_s = leader, stall_s

    def plan(self) -> None:
        pass

    def _load_weights(self) -> LoadedModel:
        return PipelineModel(self._leader, self.source, self.options)

    def load(self) -> None:
        super().load()
        self._leader.watch(self._stall_s)
