"""Fill in the middle: the prompt that has a code model write between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quickset_engine.api import RequestError


class InfillFormat(NamedTuple):
    """The markers before the first text, between the two, and after the second."""

    markers: Sequence[str]
    suffix_first: bool = False


LAYOUTS = [
    InfillFormat(
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    ),  # Qwen, CodeGemma, Granite 4
    InfillFormat(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]),  # StarCoder, Granite 3
    InfillFormat(
        ["<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"]
    ),  # DeepSeek
    InfillFormat(["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"]),  # GLM
    InfillFormat(["▁<PRE>", "▁<SUF>", "▁<MID>"]),  # Code Llama
    InfillFormat(
        ["<[fim-suffix]>", "<[fim-prefix]>", "<[fim-middle]>"], suffix_first=True
    ),  # Seed-Coder
    InfillFormat(["[SUFFIX]", "[PREFIX]"], suffix_first=True),  # Codestral
]
# A middle ends with one of these, even where a chat's turn ends with another token.
ENDS = ["<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>"]
ENDS += ["<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"]


# What a model that was trained on whole repositories has before a project and before each file.
PROJECTS, FILES = (
    ["<|repo_name|>", "<repo_name>", "<reponame>"],
    ["<|file_sep|>", "<file_sep>", "<filename>"],
)


class Infill:
    def __init__(self, vocab: Mapping[str, int]) -> None:
        known = (layout for layout in LAYOUTS if all(m in vocab for m in layout.markers))
        self._layout = layout = next(known, InfillFormat([]))
        self._markers = [vocab[marker] for marker in layout.markers]
        self.ends = [*self._markers, *(vocab[end] for end in ENDS if end in vocab)]
        self.project, self.file = (
            [vocab[m] for m in own if m in vocab][:1] for own in (PROJECTS, FILES)
        )

    @property
    def is_known(self) -> bool:
        return bool(self._markers)

    def is_in(self, prompt: Sequence[int]) -> bool:
        return not set(self._markers).isdisjoint(prompt)

    def prompt(self, prefix: list[int], suffix: list[int]) -> list[int]:
        if not self._markers:
            problem = "suffix: this model has no tokens for filling in the middle"
            raise RequestError(problem, "suffix", "unsupported")
        first, second = (suffix, prefix) if self._layout.suffix_first else (prefix, suffix)
        return [self._markers[0], *first, self._markers[1], *second, *self._markers[2:]]
