"""The fields that requests to an encoder share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from quickset_engine.api import EncoderCheckpoint

from ..http.errors import ApiError
from .parameters import Parameters, whole

Count = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(whole)]


def _switch(value: Any) -> Any:
    """Cohere and NVIDIA name the end to cut."""
    return {"END": True, "NONE": False}.get(value, value) if isinstance(value, str) else value


class EncoderRequest(Parameters):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(["truncation_direction", "truncation_side"], ("right", "Right")),
        **dict.fromkeys(["late_chunking", "return_multivector", "raw_scores"], (False,)),
        **dict.fromkeys(["return_sparse", "return_colbert_vecs"], (False,)),
        **dict.fromkeys(["embedding_type", "output_dtype"], ("float",)),
        **dict.fromkeys(["precision", "embed_dtype"], ("float32",)),
        **dict.fromkeys(["add_special_tokens", "use_activation", "activation"], (True,)),
        **dict.fromkeys(["task", "task_type", "pooling", "pooling_type"], ()),
        **dict.fromkeys(["max_length", "max_seq_length", "max_tokens_per_query"], (0,)),
        **dict.fromkeys(["instruction", "instruct", "prompt"], ("",)),
        "lora": ([],),
        "embedding_types": (["float"],),
        "output_type": ("dense",),
        "output_value": ("sentence_embedding",),
        "endianness": ("native", "little"),
        "embd_normalize": (2,),
        "max_chunks_per_doc": (1,),
    }

    model: str = ""
    truncate: Annotated[bool | None, BeforeValidator(_switch)] = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: Annotated[int | None, Field(ge=-1), BeforeValidator(whole)] = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        """Of several spellings of one field only the first is read, so they must agree."""
        extra = self.model_extra or {}
        for name, field in type(self).model_fields.items():
            if isinstance(alias := field.validation_alias, AliasChoices):
                for other in map(str, alias.choices):
                    if other in extra and _switch(extra[other]) != getattr(self, name):
                        raise ApiError(400, f"{other} contradicts {name}", param=other)
        return self

    def cut(self, checkpoint: EncoderCheckpoint, by_default: bool) -> int | None:
        """The tokens that a longer input keeps. None refuses it."""
        if tokens := self.truncate_prompt_tokens:
            return checkpoint.context if tokens == -1 else tokens
        truncates = by_default if self.truncate is None else self.truncate
        return checkpoint.context if truncates else None
