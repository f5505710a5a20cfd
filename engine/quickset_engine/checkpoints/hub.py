"""A repository on the Hugging Face hub, and its copy in the cache that other programs share."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    parse_hf_uri,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfUriError,
    HFValidationError,
    IncompleteSnapshotError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import WeakFileLock, filter_repo_objects

from .. import progress
from ..errors import LoadError, one_line
from . import weights
from .gguf import names
from .transfer import NoRanges, Transfer

MAIN = "main"
CACHE_ENTRY = re.compile(r"models--(.+?)--(.+)")
TAGGED = re.compile(r"([\w.-]+/[^:\s]+):([^:]+)")
HEADER_BYTES = 24 << 20  # of a GGUF file, which hold the largest vocabularies
# The files that tell whether a model can be served, and the others that lie beside its weights.
CONFIGS = [
    "config.json",
    "[0-9]*_*/config.json",
    "modules.json",
    "hf_quant_config.json",
]
SMALL_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja", "*_Dense/model.safetensors"]
OTHER_FORMATS = ["original/*", "onnx/*", "openvino/*"]


class NotFound(LoadError):
    """A name is no folder, and no repository that can be downloaded."""


@dataclass(frozen=True)
class Repository:
    """One branch, tag or commit of a repository."""

    id: str
    revision: str = MAIN
    cache: Path | None = None  # if it is not the usual one
    tag: str = ""  # which of its GGUF files: a quantisation, or a file's name

    @classmethod
    def parse(cls, name: str) -> "Repository":
        """Read `org/name[@revision][:QUANT]`, a web address, or a cache entry's name."""
        name = re.sub(r"^(hf|huggingface)\.co/", "", name.strip().rstrip("/"))
        if entry := CACHE_ENTRY.fullmatch(name):
            return cls("/".join(entry.groups()))
        if tagged := TAGGED.fullmatch(name):
            tag = "" if tagged[2] == "latest" else tagged[2]
            return replace(cls.parse(tagged[1]), tag=tag)
        try:
            uri = parse_hf_uri(name, constants.ENDPOINT)
        except HfUriError:
            repo_id, _, revision = name.partition("@")
            return cls(repo_id, revision or MAIN)
        if uri.type == "model" and names.is_gguf(uri.path_in_repo):
            return cls(uri.id, uri.revision or MAIN, tag=uri.path_in_repo)
        if uri.type != "model":
            raise LoadError(f"{name} is a {uri.type}, not a model")
        if "/" in (path := uri.path_in_repo) or (path and not re.search(r"\.[a-z]+$", path)):
            raise LoadError(
                f"{name} lies in a folder within a repository. Fetch it with `hf download"
                f" {uri.id} --include '{path}/*'`, and give that folder"
            )
        return cls(uri.id, uri.revision or MAIN)

    def __str__(self) -> str:
        name = self.id if self.revision == MAIN else f"{self.id}@{self.revision}"
        return f"{name}:{self.tag}" if self.tag else name

    @property
    def entry(self) -> Path:
        """Its folder in the cache, which holds all its revisions."""
        cache = self.cache or Path(constants.HF_HUB_CACHE).expanduser()
        return cache.resolve() / f"models--{self.id.replace('/', '--')}"

    def cached(self) -> tuple[Path | None, bool]:
        """Return its folder in the cache, and whether a small file is known to be missing there."""
        try:
            folder = snapshot_download(
                self.id,
                revision=self.revision,
                cache_dir=self.cache,
                allow_patterns=SMALL_FILES,
                ignore_patterns=OTHER_FORMATS,
                local_files_only=True,
            )
        except IncompleteSnapshotError as error:
            return Path(error.snapshot_path), True
        except (OSError, HFValidationError):
            return None, True
        return Path(folder), False

    def newest_commit(self) -> str:
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self._explaining():
            return str(HfApi().model_info(self.id, revision=self.revision, timeout=timeout).sha)

    def fetch(self, commit: str, config_only: bool = False) -> Path:
        """Download what a commit lacks here, and return its folder or the chosen GGUF file.

        The weights come last, so a folder that has them has everything.
        """
        folder = self.entry / "snapshots" / commit
        with self._explaining():
            listing = HfApi().list_repo_tree(self.id, recursive=True, revision=commit)
            files = {file.path: file for file in listing if isinstance(file, RepoFile)}
            if self.tag or (names.models(files) and not any(map(_is_safetensors, files))):
                return self._fetch_gguf(commit, files, config_only)
            patterns = CONFIGS if config_only and "config.json" in files else SMALL_FILES
            for name in filter_repo_objects(
                files, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS
            ):
                self._fetch_file(commit, name)
            if weights.ADAPTER_CONFIG in files and not _weights_among(files, folder):
                self._fetch_file(commit, weights.ADAPTER_CONFIG)
                self._fetch_weights(commit, [files[n] for n in weights.ADAPTER_FILES if n in files])
            elif not config_only and "config.json" in files:
                self._fetch_weights(commit, _weights_among(files, folder))
        return folder

    def cached_ggufs(self) -> dict[str, Path]:
        """Find its GGUF models by name. Each may have come with another commit; the latest wins."""
        folders = sorted(self.entry.glob("snapshots/*/"), key=lambda path: path.stat().st_mtime)
        if current := self.cached()[0]:
            folders = [*folders, current] if self.revision == MAIN else [current]
        elif self.revision != MAIN:
            return {}
        return {name: folder / name for folder in folders for name in ggufs_in(folder)}

    def cached_gguf(self) -> Path | None:
        """Return the GGUF file that it means, if that is here."""
        if not self.tag and any(self.entry.glob("snapshots/*/*.safetensors")):
            return None
        found = names.choices(self.tag, present := self.cached_ggufs())
        return present[found[0]] if len(found) == 1 else None

    def point_to(self, commit: str) -> None:
        """Make the revision stand for this commit in the cache, for other programs too."""
        if commit == self.revision or self.cached()[0] == self.entry / "snapshots" / commit:
            return
        with self._explaining():
            (ref := self.entry / "refs" / self.revision).parent.mkdir(parents=True, exist_ok=True)
            (written := self.entry / f"{uuid.uuid4().hex}.ref").write_text(commit)
            written.replace(ref)

    def discard_remains(self) -> None:
        """Delete unfinished files that no process is writing, unless another branch needs them."""
        if [ref.name for ref in self.entry.glob("refs/*")] == [self.revision]:
            for path in self.entry.glob("blobs/*.incomplete"):
                with suppress(OSError), self._locked(path.name.partition(".")[0], timeout=0.1):
                    path.unlink()

    def _locked(self, blob: str, timeout: float | None = None) -> AbstractContextManager[object]:
        """Take the lock that the hub's own client holds while it downloads a file."""
        (locks := self.entry.parent / ".locks" / self.entry.name).mkdir(parents=True, exist_ok=True)
        return WeakFileLock(locks / f"{blob}.lock", timeout=timeout)

    def _fetch_file(self, commit: str, name: str) -> None:
        hf_hub_download(self.id, name, revision=commit, cache_dir=self.cache)

    def _fetch_gguf(self, commit: str, files: dict[str, RepoFile], header_only: bool) -> Path:
        if len(found := names.choices(self.tag, files)) != 1:
            tags = ", ".join(names.tag(name, files) for name in found or names.models(files))
            problem = f"has no GGUF file that is just {self.tag or names.USUAL[0]}"
            advice = f". Add a colon and one of {tags}" if tags else ""
            raise LoadError(f"{self.id} {problem}{advice}")
        parts = [files[name] for name in names.parts(found[0]) if name in files]
        folder = self.entry / "snapshots" / commit
        if header_only and found[0] not in ggufs_in(folder):
            folder = Path(_headers().name, commit)
            with suppress(NoRanges):
                for file in parts:
                    self._transfer(commit, file, lambda _: None).head(
                        folder / file.path, HEADER_BYTES
                    )
                return folder / found[0]
        self._fetch_weights(commit, parts)
        return self.entry / "snapshots" / commit / found[0]

    def _fetch_weights(self, commit: str, files: list[RepoFile]) -> None:
        folder = self.entry / "snapshots" / commit
        files = [file for file in files if not (folder / file.path).is_file()]
        if not files:
            return
        with progress.downloading(str(self), sum(file.size for file in files)) as advance:
            transfers = {file.path: self._transfer(commit, file, advance) for file in files}
            self._require_room(list(transfers.values()))
            for name, transfer in transfers.items():
                with self._locked(transfer.target.name):
                    if transfer.target.exists():
                        advance(transfer.size)
                    else:
                        with suppress(NoRanges):
                            transfer.run()
                    transfer.discard()
                self._fetch_file(commit, name)  # links it, or fetches it whole without ranges

    def _transfer(self, commit: str, file: RepoFile, advance: Callable[[int], None]) -> Transfer:
        url = hf_hub_url(self.id, file.path, revision=commit)
        etag = get_hf_file_metadata(url, retry_on_errors=True).etag or ""
        if not re.fullmatch(r"[\w-]+", etag):
            raise OSError(f"the server gives {file.path} no usable ETag")
        sha256 = file.lfs.sha256 if file.lfs else None
        return Transfer(url, self.entry / "blobs" / etag, file.size, sha256, advance)

    def _require_room(self, transfers: list[Transfer]) -> None:
        blobs = self.entry / "blobs"
        blobs.mkdir(parents=True, exist_ok=True)
        here = sum(p.stat().st_size for t in transfers for p in blobs.glob(f"{t.target.name}*"))
        needed, free = sum(t.size for t in transfers) - here, shutil.disk_usage(blobs).free
        if needed > free:
            raise LoadError(
                f"{self} needs {needed / 1e6:,.0f} MB more in {self.entry.parent}, where"
                f" {free / 1e6:,.0f} MB are free. Make room with `quickset rm`, or set HF_HOME"
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            advice = "accept its terms at Hugging Face, and run `hf auth login`"
            raise LoadError(f"{self} is gated: {advice}") from error
        except RevisionNotFoundError as error:
            raise LoadError(f"{self.id} has no branch, tag or commit {self.revision}") from error
        except LoadError:
            raise
        except Exception as error:  # the hub passes on those of its HTTP and Xet clients
            if "/" not in self.id or isinstance(error, HFValidationError | RepositoryNotFoundError):
                problem = f"'{self}' is neither a folder nor a Hugging Face repository you can read"
            else:
                problem = f"{self} is not a folder, and cannot be downloaded: {one_line(error)}"
            raise NotFound(problem) from error


def ggufs_in(folder: Path) -> list[str]:
    """Name the GGUF models below a folder that have all their parts."""
    present = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}
    return [name for name in names.models(present) if present >= set(names.parts(name))]


def is_header_only(path: Path) -> bool:
    """Say whether this stands in for a GGUF file that is not here, with a hole for weights."""
    return bool(_headers.cache_info().currsize) and path.is_relative_to(_headers().name)


@cache
def _headers() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="quickset-")


def _is_safetensors(name: str) -> bool:
    return "/" not in name and name.endswith(".safetensors")


def _weights_among(files: dict[str, RepoFile], folder: Path) -> list[RepoFile]:
    """Choose the weights to download. `folder` has the index already."""
    present = [*filter(_is_safetensors, files)]
    wanted = [*filter(weights.is_extra, present), *weights.wanted(present, folder)]
    return [files[name] for name in dict.fromkeys(wanted) if name in present]
