"""What the names of GGUF files say: their quantisation, and which of them make one model."""

import re
from collections.abc import Iterable
from pathlib import PurePath

SUFFIX = ".gguf"
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
QUANT = re.compile(r"(?:^|[-_.])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?16|FP?32|MXFP4\w*))$", re.IGNORECASE)
NOT_A_MODEL = re.compile(r"^\.|mmproj|imatrix", re.IGNORECASE)
USUAL = "Q4_K_M", "Q8_0"  # what a repository's name alone stands for


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts(name: str) -> list[str]:
    """Name all parts of a split model, given any of them."""
    if not (part := PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{i:05d}-of-{part[3]}{part[4]}" for i in range(1, int(part[3]) + 1)]


def stem(name: str) -> str:
    return part[1] if (part := PART.fullmatch(name)) else name[: -len(SUFFIX)]


def models(names: Iterable[str]) -> list[str]:
    """Pick the file that stands for each model: its only one, or its first."""
    files = (name for name in names if is_gguf(name) and parts(name)[:1] == [name])
    return sorted(name for name in files if not NOT_A_MODEL.search(PurePath(name).name))


def tag(name: str, beside: Iterable[str] = ()) -> str:
    """Return what follows the colon in `REPO:QUANT`. It may have to be the file's name."""
    found = QUANT.search(stem(name))
    return found[1] if found and choices(found[1], {name, *beside}) == [name] else name


def choices(wanted: str, names: Iterable[str]) -> list[str]:
    """List the models that a tag may mean. An empty one means the usual quantisation."""
    files, wanted = models(names), wanted.lower()
    if not wanted:
        return next(filter(None, (choices(usual, files) for usual in USUAL)), files)
    named = [name for name in files if wanted in map(str.lower, parts(name))]
    quants = {name: found[1].lower() for name in files if (found := QUANT.search(stem(name)))}
    exact = [name for name, quant in quants.items() if quant == wanted]
    return named or exact or [name for name, quant in quants.items() if quant == f"ud-{wanted}"]
