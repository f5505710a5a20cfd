"""`quickset serve` as one of several ranks, of which only rank 0 has the HTTP port."""

import gc
import signal

from quickset_engine import Engine, ring
from quickset_engine.errors import one_line

from . import serving
from .config import Config


def serve(config: Config) -> None:
    """As `serving.serve`, which is all that it does outside a ring."""
    if not ring.is_launched():
        serving.serve(config)
        return
    _refuse_other_models(config)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for MLX to return
    link = ring.join()
    if not link.rank:
        _lead(ring.Leader(link), config)
        return
    gc.freeze()
    try:
        ring.follow(link, config.model, config.engine)
    except ring.RingError as error:
        raise serving.StartError(f"rank {link.rank} stops: {error}") from error


def _lead(leader: ring.Leader, config: Config) -> None:
    def load() -> Engine:
        engine = Engine(ring.SplitModel(leader, config.model, config.engine))
        leader.watch(config.stall_s)
        return engine

    try:
        serving.serve(config, load, lambda: leader.link.fault)
    except SystemExit:
        leader.close("rank 0's engine has stopped")
        raise
    except Exception as error:
        leader.close(one_line(error))
        if isinstance(error, ring.RingError):
            raise serving.StartError(error) from error
        raise
    leader.close()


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
