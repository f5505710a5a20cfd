"""The fields that requests to an encoder share."""

from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field

from quickset_engine.api import EncoderCheckpoint

from .parameters import Parameters, whole

Count = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(whole)]


def _switch(value: Any) -> Any:
    """Cohere and NVIDIA name the end to cut."""
    return {"END": True, "NONE": False}.get(value, value) if isinstance(value, str) else value


class EncoderRequest(Parameters):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(["truncation_direction", "truncation_side"], ("right", "Right")),
        **dict.fromkeys(["late_chunking", "return_multivector", "raw_scores"], (False,)),
        **dict.fromkeys(["embedding_type", "output_dtype"], ("float",)),
        **dict.fromkeys(["add_special_tokens", "use_activation"], (True,)),
        "max_chunks_per_doc": (1,),
        "task": (),
    }

    model: str = ""
    truncate: Annotated[bool | None, BeforeValidator(_switch)] = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: Annotated[int | None, Field(ge=-1), BeforeValidator(whole)] = None

    def cut(self, checkpoint: EncoderCheckpoint, by_default: bool) -> int | None:
        """The tokens that a longer input keeps. None refuses it."""
        if tokens := self.truncate_prompt_tokens:
            return checkpoint.context if tokens == -1 else tokens
        truncates = by_default if self.truncate is None else self.truncate
        return checkpoint.context if truncates else None
