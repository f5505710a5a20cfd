"""POST /infill, as llama.cpp has it for llama.vim and llama.vscode."""

import re
import time
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from quickset_engine.api import RequestError, Sampling

from ..chat.completion import Completion
from ..chat.conversation import Json, Settings
from ..http.bodies import Schema, read_body
from ..http.streaming import whole_reply
from ..http.threads import off_loop
from ..runtime.generation import Generation
from ..runtime.services import Services
from .openai.constraints import Constrained
from .parameters import TokenCount

USUAL_SAMPLERS = {"penalties", "top_k", "top_p", "min_p", "temperature"}


class Chunk(Schema):
    text: str
    filename: str = "untitled"


class InfillRequest(Constrained):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Chunk], Field(max_length=1024)] = Field([])
    prompt: str = ""  # the cursor's line, up to the cursor
    max_tokens: TokenCount = None
    n_indent: Annotated[int, Field(ge=0, le=1000)] = 0
    t_max_predict_ms: float = 0
    t_max_prompt_ms: float = 0  # llama.cpp does not heed it either
    id_slot: int = -1
    samplers: list[str] = Field(list(USUAL_SAMPLERS))
    response_fields: Annotated[list[str], Field(max_length=100)] = Field([])
    stream: Literal[False] = False
    n: Literal[1] = 1

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        return self._settings("infill-", defaults, arrival=arrival, max_tokens=self.max_tokens)

    def is_greedy(self) -> bool:
        """llama.cpp's infill sampler keeps only very likely tokens. This takes the likeliest."""
        if "infill" in self.samplers or self.max_tokens == 0:
            return True
        if not set(self.samplers) >= USUAL_SAMPLERS:
            raise RequestError("samplers must have infill, or all the usual ones", "samplers")
        return False


class Ending:
    """Ends a middle at a line that is indented too little, or at a line's end once time is up."""

    def __init__(self, body: InfillRequest) -> None:
        indent = body.n_indent
        self.dedent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])" if indent else r"(?!)")
        self._limit_s, self._started, self._line = body.t_max_predict_ms / 1e3, 0.0, ""

    def __call__(self, piece: str) -> bool:
        self._started = self._started or time.monotonic()
        text = self._line + piece
        self._line = text[max(0, text.rfind("\n")) :]
        is_late = 0 < self._limit_s < time.monotonic() - self._started
        return bool(self.dedent.search(text)) or (is_late and "\n" in piece)


class Infills:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def create(self, http: Request) -> Response:
        arrival, body = time.perf_counter(), await read_body(http, InfillRequest)
        service = await self._services.language(body.model)
        body.temperature = 0.0 if body.is_greedy() else body.temperature
        info, files = service.info, [(chunk.filename, chunk.text) for chunk in body.input_extra]
        room = info.capacity - min(body.max_tokens or 256, info.capacity // 4)
        texts = body.input_prefix + body.prompt, body.input_suffix
        prompt, is_cut = await off_loop(service.plain.around, *texts, files, room)
        completion = Completion(prompts=[prompt], until=lambda: Ending(body), **body.demand())
        generation = await service.complete(completion, body.settings(info.sampling, arrival))

        async def reply() -> Json:
            (answer,) = await generation.answers()
            dedent = Ending(body).dedent.search(answer.text)
            whole = _counts(generation) | {
                "content": answer.text[: dedent.end()] if dedent else answer.text,
                "model": info.name,
                "stop": True,
                "truncated": is_cut,
            }
            return _chosen(whole, body.response_fields) if body.response_fields else whole

        return await whole_reply(generation, reply(), http)


def _counts(generation: Generation) -> Json:
    usage, times = generation.usage, generation.timings
    timings: Json = {"cache_n": usage.cached}
    for name, count, ms in (
        ("prompt", usage.prompt - usage.cached, times.prefill_ms),
        ("predicted", usage.completion, times.decode_ms),
    ):
        timings |= {f"{name}_n": count, f"{name}_ms": ms}
        timings[f"{name}_per_token_ms"] = count and ms / count
        timings[f"{name}_per_second"] = ms and 1e3 * count / ms
    return {
        "tokens_evaluated": usage.prompt,
        "tokens_predicted": usage.completion,
        "tokens_cached": usage.prompt + usage.completion,
        "timings": timings,
    }


def _chosen(reply: Json, paths: list[str]) -> Json:
    """Keep only these fields. A nested one is named by its path, such as timings/prompt_n."""
    flat: dict[str, Any] = reply | {f"timings/{k}": v for k, v in reply["timings"].items()}
    return {path: flat[path] for path in paths if path in flat}
