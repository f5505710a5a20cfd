"""Lists the models that are on this machine: in the Hugging Face cache, or under a folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from ..errors import LoadError
from .checkpoint import Checkpoint
from .hub import CACHE_ENTRY, MAIN, NotFound, Repository
from .locating import is_whole, offline
from .locating import updating as updating

DEPTH = 2  # LM Studio keeps a model in PUBLISHER/NAME
TOKENIZERS = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.txt"
DRAFTER_WORDS = "draft", "eagle", "assistant", "dspark", "_mtp"


@dataclass(frozen=True)
class Entry:
    """A repository's folder in the Hugging Face cache, in whatever state it was left.

    The hub's own scan leaves out one that is damaged, which could then never be deleted.
    """

    path: Path

    @property
    def id(self) -> str:
        return Repository.parse(self.path.name).id

    @property
    def nbytes(self) -> int:
        files = {path.resolve() for path in self.path.rglob("*") if path.is_file()}
        return sum(path.stat().st_size for path in files)

    @property
    def is_begun(self) -> bool:
        """Whether any weights were downloaded. `quickset fit` fetches configs alone."""
        patterns = "blobs/*.incomplete", "snapshots/*/*.safetensors"
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    def models(self) -> list[Checkpoint]:
        """Return each branch or tag that is whole, or without any each commit that is."""
        refs = self.path / "refs"
        named = [path.relative_to(refs).as_posix() for path in refs.rglob("*") if path.is_file()]
        commits = [path.name for path in self.path.glob("snapshots/*/")]
        return self._whole(named) or self._whole(commits)

    def _whole(self, revisions: list[str]) -> list[Checkpoint]:
        found = []
        for revision in sorted(revisions, key=lambda name: (name != MAIN, name)):
            with suppress(LoadError), offline():
                found.append(Checkpoint(str(Repository(self.id, revision))))
        return found

    def delete(self) -> None:
        """Delete it, with the files in the cache's shared store that nothing else uses."""
        nothing = frozenset[Path]()
        doomed = {"blobs": nothing, "refs": nothing, "snapshots": nothing}
        repos = frozenset([self.path])
        DeleteCacheStrategy(0, repos=repos, cache_dir=self.path.parent, **doomed).execute()
        if self.path.exists():
            raise LoadError(f"{self.path} could not be deleted")


def entries() -> list[Entry]:
    """List the cached repositories, whole or not, whichever program fetched them."""
    folders = Path(constants.HF_HUB_CACHE).expanduser().resolve().glob("models--*/")
    found = [Entry(path) for path in folders if CACHE_ENTRY.fullmatch(path.name)]
    return sorted(found, key=lambda entry: entry.id.lower())


def entry_of(name: str) -> Entry:
    """Find a repository in the cache by its name or web address, or by the name's last part."""
    repository, known = Repository.parse(name), entries()
    if repository.revision != MAIN:
        raise LoadError(f"{name} is one revision. Give {repository.id}, which stands for them all")
    wanted = repository.id.lower()
    found = [entry for entry in known if entry.id == repository.id]
    found = found or [entry for entry in known if f"/{entry.id}".lower().endswith(f"/{wanted}")]
    if len(found) > 1:
        raise LoadError(f"{name} could be {' or '.join(entry.id for entry in found)}")
    if not found:
        raise LoadError(f"{name} is not in the Hugging Face cache; `quickset models` lists what is")
    return found[0]


def has_config(name: str) -> bool:
    folder, _ = Repository.parse(name).cached()
    return bool(folder and (folder / "config.json").is_file())


def complete(checkpoint: Checkpoint) -> None:
    """Fetch the files that another program left out of a cached commit, if the hub answers."""
    entry = checkpoint.folder.parent.parent
    if CACHE_ENTRY.fullmatch(entry.name):
        repository = Repository(Entry(entry).id, cache=entry.parent)
        with suppress(NotFound):
            repository.fetch(checkpoint.folder.name, config_only=not checkpoint.is_whole)


def folders_under(root: Path, depth: int = DEPTH) -> Iterator[Path]:
    """Yield the folders with a config and weights, the root included."""
    if (root / "config.json").is_file():
        yield from [root] if is_whole(root) else []
    elif depth:
        for inner in sorted(root.glob("[!.]*/")):
            yield from folders_under(inner, depth - 1)


def is_drafter(checkpoint: Checkpoint) -> bool:
    """Say whether it is a trained drafter, which reads another model's hidden states."""
    config = checkpoint.config
    names = f"{config.get('architectures')} {config.get('model_type')}".lower()
    return "draft_vocab_size" in config or any(word in names for word in DRAFTER_WORDS)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any((checkpoint.folder / name).is_file() for name in TOKENIZERS)
