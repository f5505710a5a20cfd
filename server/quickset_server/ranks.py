"""`quickset serve` as one of several ranks, of which only rank 0 has the HTTP port."""

import gc
import signal
import sys

from quickset_engine.api import distributed, one_line

from . import serving
from .config import Config


def serve(config: Config) -> None:
    """As `serving.serve`, which is all that it does on one machine."""
    if not distributed.is_launched():
        serving.serve(config)
        return
    _refuse_other_models(config)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for MLX to return
    link = distributed.join()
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
    finally:  # the other ranks end too, and with the same cause
        cause = sys.exception()
        if isinstance(cause, SystemExit):
            cause = RuntimeError("rank 0's engine has stopped")
        leader.close(one_line(cause) if cause else None)


def _refuse_other_models(config: Config) -> None:
    for flag, is_given in (
        ("--offer", config.offer),
        ("--models-dir", config.models_dirs),
        ("--idle-unload", config.idle_unload_s is not None),
    ):
        if is_given:
            raise serving.StartError(
                f"{flag} cannot go with several ranks: they load one model together, at the start"
            )
