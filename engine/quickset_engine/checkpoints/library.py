"""Lists the models that are on this machine: in the Hugging Face cache, a store or a folder."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from ..errors import LoadError
from .checkpoint import Checkpoint
from .gguf import names, ollama
from .hub import CACHE_ENTRY, MAIN, NotFound, Repository
from .locating import is_whole, offline
from .locating import updating as updating
from .opening import open_checkpoint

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
    def changed_at(self) -> float:
        """When a file last arrived, or it was last pulled."""
        with suppress(FileNotFoundError):
            return max(p.stat().st_mtime for p in [self.path, *self.path.glob("snapshots/**/")])
        return 0.0

    @property
    def is_begun(self) -> bool:
        """Whether any weights were downloaded. `quickset fit` fetches configs alone."""
        patterns = "blobs/*.incomplete", "snapshots/*/*.safetensors", "snapshots/**/*.gguf"
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    def models(self) -> list[Checkpoint]:
        """Return each branch or tag that is whole, or else each commit, and each GGUF model."""
        refs = self.path / "refs"
        named = [path.relative_to(refs).as_posix() for path in refs.rglob("*") if path.is_file()]
        commits = [path.name for path in self.path.glob("snapshots/*/")]
        return [*(self._whole(named) or self._whole(commits)), *_opened(self.ggufs())]

    def ggufs(self) -> dict[str, Path]:
        """Find its GGUF models, by their full names."""
        files = Repository(self.id).cached_ggufs()
        return {f"{self.id}:{names.tag(name, files)}": path for name, path in files.items()}

    def _whole(self, revisions: list[str]) -> list[Checkpoint]:
        ordered = sorted(revisions, key=lambda name: (name != MAIN, name))
        found = _opened(str(Repository(self.id, revision)) for revision in ordered)
        return [checkpoint for checkpoint in found if checkpoint.path.is_dir()]

    def delete_gguf(self, tag: str) -> None:
        """Delete one of its GGUF models from every commit, or all of it if no other is left."""
        files = Repository(self.id).cached_ggufs()
        if len(found := names.choices(tag, files)) != 1:
            raise LoadError(f"{self.id}:{tag} is not downloaded; `quickset models` lists what is")
        if len(files) == 1 and not any(self.path.glob("snapshots/*/*.safetensors")):
            self.delete()
            return
        links = [f / part for f in self.path.glob("snapshots/*/") for part in names.parts(found[0])]
        blobs = {link.parent / link.readlink() for link in links if link.is_symlink()}
        used = {p.resolve() for p in self.path.glob("snapshots/**/*") if p not in links}
        for path in [*(blob for blob in blobs if blob.resolve() not in used), *links]:
            path.unlink(missing_ok=True)

    def delete(self) -> None:
        """Delete it, with the files in the cache's shared store that nothing else uses."""
        nothing = frozenset[Path]()
        doomed = {"blobs": nothing, "refs": nothing, "snapshots": nothing}
        repos = frozenset([self.path])
        DeleteCacheStrategy(0, repos=repos, cache_dir=self.path.parent, **doomed).execute()
        if self.path.exists():
            raise LoadError(f"{self.path} could not be deleted")


def _opened(sources: Iterable[str]) -> list[Checkpoint]:
    found = []
    for source in sources:
        with suppress(LoadError), offline():
            found.append(open_checkpoint(source))
    return found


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
    wanted = repository.id.partition(":")[0].lower()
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


def entry_with(path: Path) -> Entry | None:
    """Return the repository in the cache that holds a checkpoint's folder or file."""
    return next((Entry(up) for up in path.parents if CACHE_ENTRY.fullmatch(up.name)), None)


def short_name(path: Path) -> str:
    return names.stem(path.name) if names.is_gguf(path.name) else path.absolute().name


def complete(checkpoint: Checkpoint) -> None:
    """Fetch the files that another program left out of a cached commit, if the hub answers."""
    entry = checkpoint.path.parent.parent
    if CACHE_ENTRY.fullmatch(entry.name):
        repository = Repository(Entry(entry).id, cache=entry.parent)
        with suppress(NotFound):
            repository.fetch(checkpoint.path.name, config_only=not checkpoint.is_whole)


def stores() -> list[Path]:
    """List the folders in which Ollama and LM Studio keep their models on this machine."""
    studios = (Path.home() / name / "models" for name in (".lmstudio", ".cache/lm-studio"))
    return [*ollama.stores(), *(folder for folder in studios if folder.is_dir())]


def models_under(root: Path) -> dict[str, Path]:
    """Find folders with a config and weights, GGUF files and Ollama's manifests, and name each."""
    if ollama.is_store(root):
        return {ollama.name_of(path): path for path in ollama.manifests(root)}
    found = {path.relative_to(root).as_posix(): path for path in _under(root, DEPTH)}
    return {
        root.name if path == root else name if path.is_dir() else names.stem(name): path
        for name, path in found.items()
    }


def _under(root: Path, depth: int) -> Iterator[Path]:
    yield from (root / name for name in names.models(path.name for path in root.glob("*")))
    if (root / "config.json").is_file():
        yield from [root] if is_whole(root) else []
    elif depth:
        for inner in sorted(root.glob("[!.]*/")):
            yield from _under(inner, depth - 1)


def is_drafter(checkpoint: Checkpoint) -> bool:
    """Say whether it is a trained drafter, which reads another model's hidden states."""
    config = checkpoint.config
    names = f"{config.get('architectures')} {config.get('model_type')}".lower()
    return "draft_vocab_size" in config or any(word in names for word in DRAFTER_WORDS)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    path = checkpoint.path
    return path.is_file() or any((path / name).is_file() for name in TOKENIZERS)
