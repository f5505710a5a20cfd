"""An encoder's folder: all that is known without its weights. Any thread may use it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from ..checkpoints import open_checkpoint
from ..checkpoints.checkpoint import plain_path
from ..errors import LoadError, RequestError
from .kinds import BERTS, ROBERTAS, kind_of
from .recipe import Recipe
from .texts import CASE, DOCUMENT, INSTRUCTION, JUDGE, Frame, Text, share, tokenize

MAX_CAUSAL_TOKENS = 8192  # the keys and values of so many are counted as part of the model
MAX_PAIRED_TOKENS = 10_000_000  # of one request, in which each document repeats the query
MAX_ROWS = 4096  # of a pass over several texts


class EncoderCheckpoint:
    def __init__(self, name: str) -> None:
        self.files = files = open_checkpoint(name)
        self.name, self.folder, self.config = files.name, files.path, files.config
        if not (kind := kind_of(files)):
            raise LoadError(f"{name} is not a BERT, XLM-RoBERTa or Qwen3 encoder")
        self.kind = kind
        self.is_causal = self.config["model_type"] not in BERTS
        self._asks = self.is_causal and kind == "rerank"
        with files.reading("modules"):
            self.recipe = Recipe(self.folder, kind, self.is_causal)
        with files.reading("tokenizer"), plain_path(self.folder) as folder:
            stock = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._tokenizer: Tokenizer = stock.backend_tokenizer
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            if self.recipe.answers and JUDGE not in str(stock.chat_template):
                raise LoadError(f"{name} asks its question in other words than Qwen3-Reranker")
            if self._asks:
                self._frame = Frame.of_question(self._tokenizer)
                self._tokenizer.encode_special_tokens = True  # or a document could give the answer
            else:
                self._frame = Frame.of(self._tokenizer, is_pair=kind == "rerank")
        # RoBERTa numbers its positions from after its padding token.
        is_roberta = self.config["model_type"] in ROBERTAS
        with files.reading("longest input"):
            self.first_position: int = self.config.get("pad_token_id", 1) + 1 if is_roberta else 0
            trained = float(self.recipe.max_tokens or stock.model_max_length)
            self.context = int(min(files.context - self.first_position, trained))
        if self.is_causal:
            self.context = min(self.context, MAX_CAUSAL_TOKENS)

    @property
    def nbytes(self) -> int:
        """The bytes of the weights, and of the most that a pass holds."""
        config, heads = self.config, self.config["num_attention_heads"]
        rows = MAX_ROWS // 8 if self.is_causal else max(MAX_ROWS, self.context)
        floats = rows * (16 * config["hidden_size"] + heads * min(self.context, 2048))
        if self.is_causal:
            slot = config["num_key_value_heads"] * config["head_dim"]  # two of them, in 16 bits
            floats += config["num_hidden_layers"] * slot * (self.context + rows)
        return int(self.files.weight_bytes + 4 * floats)

    @property
    def dimensions(self) -> int:
        dense = [
            config["out_features"] for name, _, config in self.recipe.stages if name == "Dense"
        ]
        return int(dense[-1] if dense else self.config["hidden_size"] * len(self.recipe.pooling))

    @property
    def answers(self) -> list[int]:
        """The tokens with which a causal reranker says yes and no."""
        words = self._tokenizer.encode_batch(["yes", "no"], add_special_tokens=False)
        return self.recipe.answers or [word.ids[0] for word in words]

    def is_own(self, tokens: list[int]) -> bool:
        """Say whether these ids have the control tokens that the tokenizer puts around text."""
        return self._frame.inside(tokens) is not None

    def never_writes(self, tokens: Collection[int]) -> bool:
        """Say whether one of these ids is the tokenizer's for no text at all."""
        vocab = range(self.config["vocab_size"])
        return any(token not in vocab or token in self._unused for token in tokens)

    @cached_property
    def _unused(self) -> set[int]:
        """The places that BERT's vocabularies keep free. Their names split into other tokens."""
        vocabulary = self._tokenizer.get_vocab().items()
        spare = {name: token for name, token in vocabulary if re.fullmatch(r"\[unused\d+]", name)}
        spelled = self._tokenize(list(spare))
        return set(spare.values()) - {token for tokens in spelled for token in tokens}

    def texts(
        self, inputs: Sequence[str | list[int]], prompt: str | None = None, cut: int | None = None
    ) -> list[Text]:
        """Tokenise inputs to embed. Ids must pass `is_own`. A longer input keeps `cut` tokens."""
        prompt = self.recipe.default_prompt if prompt is None else prompt
        room, unpooled = self._room(cut), 0
        if prompt and not self.recipe.pools_prompt:
            unpooled = len(self._frame.opening) + len(self._tokenize([prompt])[0])
        strings = iter(self._tokenize([prompt + s for s in inputs if isinstance(s, str)]))
        texts = []
        for index, given in enumerate(inputs):
            place, is_string = f"input[{index}]", isinstance(given, str)
            tokens = next(strings) if isinstance(given, str) else self._checked(given, place)
            if len(tokens) > room and cut is None:
                raise self._too_long(place, place)
            texts.append(self._frame.around(tokens[:room], unpooled=unpooled * is_string))
            if not texts[-1]:
                raise RequestError(f"{place} has no tokens", place)
        return texts

    def pairs(
        self,
        query: str,
        documents: Sequence[str],
        prompt: str | None = None,
        cut: int | None = None,
        document_tokens: int | None = None,
    ) -> list[Text]:
        """Tokenise pairs to rerank. A pair keeps `cut` tokens, a document `document_tokens`."""
        prompt = self.recipe.default_prompt if prompt is None else prompt
        if self._asks:
            query = CASE.format(instruction=prompt or INSTRUCTION, query=query)
            documents = [f"{DOCUMENT} {document}" for document in documents]
            if document_tokens:
                document_tokens += len(self._tokenize([DOCUMENT])[0])
        else:
            query = prompt + query
        first, *seconds = self._tokenize([query, *documents])
        room, texts, total = self._room(cut), [], 0
        for index, second in enumerate(seconds):
            whole, second = len(first) + len(second), second[:document_tokens]
            if len(first) + len(second) > room and cut is None:
                raise self._too_long(f"the query with documents[{index}]", f"documents[{index}]")
            kept = share(room, len(first), len(second))
            pair = self._frame.around(first[: kept[0]], second[: kept[1]])
            texts.append(replace(pair, is_cut=len(pair) < whole + self._frame.size))
            if (total := total + len(texts[-1])) > MAX_PAIRED_TOKENS:
                problem = f"the pairs have more than {MAX_PAIRED_TOKENS:,} tokens together"
                raise RequestError(problem, "documents")
        return texts

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self.recipe.lowers else texts
        return tokenize(self._tokenizer, texts, self.context)

    def _room(self, cut: int | None) -> int:
        if (room := min(cut or self.context, self.context) - self._frame.size) < 1:
            raise RequestError(f"{self.name} needs {self._frame.size} tokens beside the text")
        return room

    def _checked(self, tokens: list[int], place: str) -> list[int]:
        if not 0 <= min(tokens) <= max(tokens) < (vocab := self.config["vocab_size"]):
            raise RequestError(f"{place}: ids must lie between 0 and {vocab - 1}", place)
        return self._frame.inside(tokens) or []

    def _too_long(self, what: str, param: str) -> RequestError:
        flag = ", or start the server with --truncate" if self.kind == "embedding" else ""
        return RequestError(
            f"{what} has more than the {self.context} tokens that {self.name} reads. Split it, or"
            f' send "truncate": true{flag}',
            param,
            "context_length_exceeded",
        )
