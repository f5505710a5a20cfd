"""`quickset serve` as one of several ranks, of which only rank 0 has the HTTP port."""

import gc
import signal

from quickset_engine.api import LoadError, distributed, one_line

from . import serving
from .config import Config
from .http.access import is_local_name


def serve(config: Config) -> None:
    """As `serving.serve`, which is all that it does on one machine."""
    if not distributed.is_launched():
        serving.serve(config)
        return
    _refuse_other_models(config)
    _require_a_key_if_exposed(config)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for MLX to return
    link = distributed.join(config.api_key or "")
    if not link.rank:
        _lead(distributed.Leader(link), config)
        return
    gc.freeze()
    try:
        distributed.follow(link, config.model, config.engine)
    except distributed.PipelineError as error:
        raise serving.StartError(f"rank {link.rank} stops: {error}") from error


def _lead(leader: distributed.Leader, config: Config) -> None:
    named = config.model, config.engine, config.stall_s
    try:
        serving.serve(
            config, lambda: [distributed.ServedPipeline(leader, *named)], lambda: leader.link.fault
        )
    except distributed.PipelineError as error:
        raise serving.StartError(error) from error
    except (serving.StartError, LoadError) as error:
        leader.close(one_line(error))  # if the model was never loaded, the others are still waiting
        raise


def _require_a_key_if_exposed(config: Config) -> None:
    exposed = [address for address in distributed.addresses() if not is_local_name(address)]
    if exposed and config.is_local_only:
        raise serving.StartError(
            f"anyone who can reach {exposed[0]} could join as a rank and read every conversation:"
            " give all ranks the same --api-key-file (mlx.launch does not pass QUICKSET_API_KEY"
            " on), or accept that with --allow-unauthenticated"
        )


def _refuse_other_models(config: Config) -> None:
    for flag, is_given in (
        ("--offer", config.offer),
        ("--models-dir", config.models_dirs),
        ("--adapter", config.engine.adapters),
        ("a model's table in the settings file", config.settings),
        ("--idle-unload", config.idle_unload_s is not None),
    ):
        if is_given:
            raise serving.StartError(
                f"{flag} cannot go with several ranks: they load one model together, at the start"
            )
