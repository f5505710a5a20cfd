"""`quickset serve`."""

import typer

from quickset_engine.api import Options, catalog, usage

from .. import ranks
from ..config import Config
from . import options as flags
from .settings import ConfigFile


def serve(
    command: typer.Context,
    name: flags.ModelArgument = None,
    model: flags.Model = catalog.DEFAULT_MODEL,
    offer: flags.Offer = None,
    models_dir: flags.ModelsDir = None,
    adapter: flags.Adapter = None,
    idle_unload: flags.IdleUnload = None,
    truncate: flags.Truncate = False,
    drafter: flags.Drafter = "auto",
    rows: flags.Rows = "auto",
    chain: flags.Chain = False,
    quantize: flags.Quantize = None,
    kernels: flags.KernelChoice = "auto",
    context: flags.Context = None,
    max_batch: flags.MaxBatch = Options.max_batch,
    max_queue: flags.MaxQueue = Config.max_queue,
    memory: flags.Memory = None,
    kv_bits: flags.KvBits = None,
    disk_cache: flags.DiskCache = None,
    wire: flags.Wire = False,
    stall_timeout: flags.StallTimeout = Config.stall_s,
    host: flags.Host = Config.host,
    port: flags.Port = Config.port,
    api_key: flags.ApiKey = None,
    api_key_file: flags.ApiKeyFile = None,
    allow_origin: flags.AllowOrigin = None,
    allow_host: flags.AllowHost = None,
    allow_unauthenticated: flags.AllowUnauthenticated = False,
    home: flags.Home = None,
    config: ConfigFile = None,
) -> None:
    """Serve a model over HTTP."""
    engine = Options(
        drafter=drafter,
        rows=flags.parse_rows(rows),
        chain=chain,
        quantize=quantize,
        kernels=kernels,
        context=context,
        max_batch=max_batch,
        memory=memory,
        wire=wire,
        home=flags.parse_home(home),
        disk_cache=flags.parse_disk_cache(disk_cache, flags.parse_home(home)),
        kv_bits=kv_bits,
        adapters=flags.adapters_of(adapter),
    )
    model = flags.one_model(command, name, model)
    sources = {name: command.get_parameter_source(name) for name in command.params}
    given = [name for name, by in sources.items() if by and not by.name.startswith("DEFAULT")]
    server = Config(
        model=model,
        engine=engine,
        host=host,
        port=port,
        max_queue=max_queue,
        api_key=flags.one_key(api_key, api_key_file),
        allow_origins=allow_origin or (),
        allow_hosts=allow_host or (),
        allow_unauthenticated=allow_unauthenticated,
        stall_s=stall_timeout,
        offer=offer or (),
        models_dirs=[folder.expanduser() for folder in models_dir or ()],
        settings=command.obj.models(model, given),
        idle_unload_s=idle_unload,
        truncate=truncate,
    )
    usage.remove_stale(engine.home)
    ranks.serve(server)
