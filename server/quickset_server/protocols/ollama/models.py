"""The routes that list, describe, pull and delete models."""

import asyncio
import hashlib
import re
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from subprocess import DEVNULL, PIPE, STDOUT
from tempfile import TemporaryDirectory

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quickset_engine.api import LanguageModel, LoadError, downloads, library

from ...chat.conversation import Json
from ...config import Config
from ...http.access import require_owner
from ...http.bodies import read_body
from ...http.errors import ApiError
from ...http.streaming import LinesReply
from ...http.threads import off_loop
from ...runtime.names import REPOSITORY, Offer, exactly, short_name
from ...runtime.services import Services
from ...runtime.worker import Worker
from .schema import Named

VERSION = "0.33.0"  # of the Ollama whose protocol this follows. Apps compare it with their needs
FAR_OFF_S = 100 * 365 * 86400
PROGRESS = re.compile(r"Downloading (\S+): ([\d,]+) MB of ([\d,]+) MB")
PARAMETERS = "temperature", "top_k", "top_p", "min_p"


class Models:
    def __init__(self, worker: Worker, services: Services, config: Config) -> None:
        self._worker, self._services, self._config = worker, services, config

    async def version(self) -> Json:
        return {"version": VERSION}

    async def tags(self) -> Json:
        offers = await self._services.offers()
        return {"models": await off_loop(lambda: [*filter(None, map(_entry, offers))])}

    async def ps(self) -> Json:
        loaded = [offer for offer in await self._services.offers() if offer.is_loaded]
        return {"models": await off_loop(lambda: [*map(self._process, loaded)])}

    async def show(self, http: Request) -> Json:
        name = (await read_body(http, Named)).wanted
        model = (offer := await self._services.find(name)).model
        entry, shown = await off_loop(_entry, offer), Json(capabilities=["embedding"])
        if not entry:
            raise ApiError(404, f"the files of {offer.name} are gone", code="model_not_found")
        if model.kind == "language":
            service = await self._services.language(name)
            profile, sampling = service.profile, asdict(service.info.sampling)
            can = {"completion": True, "tools": bool(profile.template.source), "vision": model.sees}
            can |= {"thinking": profile.thinks, "insert": service.plain.infill.is_known}
            shown = {
                "capabilities": [name for name in can if can[name]],
                "template": profile.template.source,
                "parameters": "\n".join(f"{key} {sampling[key]}" for key in PARAMETERS),
            }
        stored, context = model.summary, model.capacity or model.context
        info = {
            "general.architecture": stored.family,
            "general.basename": offer.name.rpartition("/")[2],
            "general.parameter_count": stored.parameters,
            f"{stored.family}.context_length": context or stored.context,
            f"{stored.family}.embedding_length": stored.width,
        }
        return shown | {k: entry[k] for k in ("details", "modified_at")} | {"model_info": info}

    async def pull(self, http: Request) -> Response:
        require_owner(http, self._config)
        body = await read_body(http, Named)
        source = short_name(name := body.wanted) or name.removeprefix("https://huggingface.co/")
        known = exactly(self._worker.host, name)
        if known and not library.entry_with(known.model.path):
            source = ""  # it is here, and not ours to update
        elif not (short_name(name) or REPOSITORY.fullmatch(source)):
            raise ApiError(
                404,
                f"cannot pull {name!r}: Quickset pulls from Hugging Face, by a name such as"
                " hf.co/OWNER/MODEL-GGUF:Q4_K_M. `quickset serve --offer all` serves the models"
                " that Ollama has downloaded",
                param="model",
            )
        steps = self._pulling(source)
        if body.stream:
            return LinesReply(None, steps)
        async with aclosing(steps):
            return JSONResponse([step async for step in steps][-1])

    async def delete(self, http: Request) -> Response:
        require_owner(http, self._config)
        name = (await read_body(http, Named)).wanted
        await self._worker.refresh()
        if not (offer := exactly(self._worker.host, name)):
            raise ApiError(404, f"model {name!r} not found", param="model", code="model_not_found")
        download = (
            None if offer.adapter else await off_loop(downloads.Download.at, offer.model.path)
        )
        if not download:
            raise ApiError(403, f"{offer.name} is no download of Quickset's, so it is left alone")
        await self._services.withdraw(offer.model)
        await off_loop(download.delete, self._config.engine.home)
        return Response()

    async def _pulling(self, source: str) -> AsyncGenerator[Json, None]:
        yield {"status": "pulling manifest"}
        if source:
            async with aclosing(_download(source)) as steps:
                async for step in steps:
                    yield step
            await self._worker.refresh()
            if not exactly(self._worker.host, source):
                raise ApiError(400, f"{source} is downloaded, but this server cannot offer it")
        yield {"status": "success"}

    def _process(self, offer: Offer) -> Json:
        model, left = offer.model, self._worker.host.expiry(offer.model) - time.monotonic()
        size = model.weights
        if isinstance(model, LanguageModel) and (stats := model.stats):
            size = (
                model.loaded_adapters.get(offer.adapter)
                or size + stats.running_caches + stats.parked_caches
            )
        return (_entry(offer) or {"name": offer.name, "model": offer.name}) | {
            "size": size,
            "size_vram": size if model.info.kernels == "metal" else 0,
            "expires_at": _timestamp(time.time() + max(0, min(left, FAR_OFF_S))),
            "context_length": model.capacity or model.context,
        }


async def _download(source: str) -> AsyncGenerator[Json, None]:
    """Run `quickset pull` in an empty folder, where a repository's name cannot mean a path."""
    command, last = [sys.executable, "-P", "-m", "quickset_server", "pull", "--", source], ""
    with TemporaryDirectory() as empty:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, cwd=empty
        )
        try:
            assert process.stdout
            async for line in process.stdout:
                if found := PROGRESS.search(last := line.decode(errors="replace").strip()):
                    done, total = (int(mb.replace(",", "")) * 10**6 for mb in found.groups()[1:])
                    names = {
                        "status": f"pulling {found[1]}",
                        "digest": f"sha256:{_digest(found[1])}",
                    }
                    yield names | {"completed": done, "total": total}
            if await process.wait():
                raise ApiError(404, last.removeprefix("quickset: "), param="model")
        finally:
            if process.returncode is None:
                process.terminate()  # a later pull resumes it


def _entry(offer: Offer) -> Json | None:
    """Return None for a model whose files have been removed."""
    with suppress(LoadError, OSError):
        stored = offer.model.summary
        details = {
            "parent_model": offer.model.name if offer.adapter else "",
            "format": stored.format,
            "family": stored.family,
            "families": [stored.family],
            "parameter_size": f"{round(stored.parameters / 1e9, 1)}B",
            "quantization_level": stored.quantisation,
        }
        return {
            **dict.fromkeys(["name", "model"], offer.name),
            "modified_at": _timestamp(offer.model.path.stat().st_mtime),
            "size": stored.nbytes,
            "digest": _digest(f"{offer.name} {offer.model.path}"),
            "details": details,
        }
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
