"""The `pronk` command."""

import logging
import socket
from typing import Annotated

import typer
from typer import Option

from pronk_engine import EngineConfig, EngineError, StartupError
from pronk_engine.config import CacheDType, Device, DType, LoadFormat
from pronk_engine.validation import check_config

# Plain help, because rich's table cuts long flags short at 80 columns.
main = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


@main.callback()
def pronk() -> None:
    """An OpenAI-compatible inference server."""


@main.command()
def serve(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or the name of a preset.")],
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.", show_default="MODEL")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub id or a folder.", show_default="MODEL")] = None,
    device: Annotated[Device, Option(help="auto is cuda if there is a Hopper GPU.")] = "auto",
    dtype: Annotated[DType, Option(help="auto is bfloat16 on a GPU and float32 on a CPU.")] = "auto",
    kv_cache_dtype: Annotated[
        CacheDType, Option(help="auto follows --dtype. fp8 holds nearly twice the tokens, less exactly.")
    ] = "auto",
    load_format: Annotated[LoadFormat, Option(help="dummy draws random weights.")] = "auto",
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", min=1, help="The ranks to split the model over.")
    ] = 1,
    simulate_tp: Annotated[
        int | None, Option(min=1, help="Run rank 0 of this many alone. Needs --load-format dummy.")
    ] = None,
    max_model_len: Annotated[int | None, Option(min=1, help="The most tokens in a prompt and its reply.")] = None,
    max_num_seqs: Annotated[int | None, Option(min=1, help="The most requests that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(min=1, help="The most tokens in one step.")] = None,
    gpu_memory_utilization: Annotated[
        float, Option(min=0, max=1, help="The share of each GPU's memory to fill.")
    ] = 0.9,
    num_gpu_blocks_override: Annotated[
        int | None, Option(min=1, help="The pages in the cache, on either device.")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the work on prompts that start alike.")] = True,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Capture no CUDA graphs.")] = False,
) -> None:
    """Serve MODEL over OpenAI's HTTP API."""
    config = EngineConfig(
        model=model,
        device=device,
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        load_format=load_format,
        tensor_parallel_size=tensor_parallel_size,
        simulate_tp=simulate_tp,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        gpu_memory_utilization=gpu_memory_utilization,
        num_gpu_blocks_override=num_gpu_blocks_override,
        enable_prefix_caching=enable_prefix_caching,
        enforce_eager=enforce_eager,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("pronk_server", "pronk_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        check_config(config)
        with _listen(host, port) as listener:
            # This import takes seconds, which neither --help, a bad flag nor a port in use should wait for.
            from pronk_server.lifecycle import run

            run(config, listener, name=served_model_name or model, tokenizer_source=tokenizer)
    except (StartupError, EngineError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit this. Without it, a token can wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
        listener.listen()
    except OSError as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from error
    return listener
