"""Pulls a model into the Hugging Face cache with its drafter, and deletes one from there."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..cache import usage
from ..checkpoints import IsAdapter, library, open_adapter
from ..errors import LoadError
from ..loading import catalog
from ..loading.plan import LoadPlan
from ..options import Options
from .finding import kind_of


def pull(name: str, options: Options) -> Iterator[str]:
    """Download or update a model, and yield what a user should know of it."""
    with library.updating():
        try:
            is_drafter = library.is_drafter(described := catalog.find(name, config_only=True))
        except IsAdapter:
            adapter = open_adapter(name)
            yield f"{adapter.name} is in {adapter.path}. It is an adapter for {adapter.base}"
            return
        if not is_drafter:
            kind_of(described)  # a refusal comes before the download
        found = catalog.find(name)
        yield f"{found.name} is in {found.path}"
        if entry := library.entry_with(found.path):
            os.utime(entry.path)  # by which a running server knows to offer it
        if is_drafter or not library.has_tokenizer(found):
            yield "It cannot be served alone"
        elif kind_of(found) == "language":
            plan = LoadPlan.alone(found, options)
            if not plan.memory.capacity:
                yield "It does not fit this machine's memory as it is; see `quickset fit`"
            _, draft = plan.with_drafter().settle(lambda drafter: drafter.checkpoint)
            if draft and draft.name != found.name:
                yield f"Its drafter {draft.name} is in {draft.path}"


@dataclass(frozen=True)
class Download:
    """A repository in the cache, or with a tag one of its GGUF models."""

    entry: library.Entry
    tag: str = ""

    @staticmethod
    def named(name: str) -> "Download":
        name = catalog.repository(name)
        return Download(library.entry_of(name), name.partition(":")[2] * ("://" not in name))

    @staticmethod
    def at(path: Path) -> "Download | None":
        if not (entry := library.entry_with(path)):
            return None
        tags = (name.partition(":")[2] for name, file in entry.ggufs().items() if file == path)
        return Download(entry, next(tags, path.name) if path.is_file() else "")

    def __str__(self) -> str:
        return f"{self.entry.id}:{self.tag}" if self.tag else self.entry.id

    def delete(self, home: Path) -> None:
        """Delete it, and its conversations in the disk cache."""
        try:
            usage.clear(home, str(self))  # first, because a model that is gone cannot be named
        except OSError as error:
            raise LoadError(f"cannot clear the disk cache: {error}") from error
        if self.tag:
            self.entry.delete_gguf(self.tag)
        else:
            self.entry.delete()
