"""`quickset serve`."""

from quickset_engine import Options
from quickset_engine.catalog import DEFAULT_MODEL
from quickset_engine.options import default_home

from .. import serving
from ..config import Config
from .options import (
    Chain,
    Context,
    Drafter,
    Home,
    Host,
    KernelChoice,
    Kernels,
    MaxBatch,
    MaxQueue,
    Model,
    Port,
    Rows,
    parse_rows,
)


def serve(
    model: Model = DEFAULT_MODEL,
    drafter: Drafter = "auto",
    rows: Rows = "auto",
    chain: Chain = False,
    kernels: KernelChoice = Kernels.auto,
    context: Context = None,
    max_batch: MaxBatch = Options.max_batch,
    max_queue: MaxQueue = Config.max_queue,
    host: Host = Config.host,
    port: Port = Config.port,
    home: Home = None,
) -> None:
    """Serve a model over HTTP."""
    engine = Options(
        drafter=drafter,
        rows=parse_rows(rows),
        chain=chain,
        kernels=kernels.value,
        context=context,
        max_batch=max_batch,
        home=home.expanduser() if home else default_home(),
    )
    serving.serve(Config(model=model, engine=engine, host=host, port=port, max_queue=max_queue))
