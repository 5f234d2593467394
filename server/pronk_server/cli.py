"""The `pronk` command."""

import logging
import socket
from functools import partial
from typing import Annotated

import typer
from typer import Option

from pronk_engine import EngineConfig, EngineError, StartupError
from pronk_engine.config import Device, DType, LoadFormat, SchedulingPolicy
from pronk_engine.validation import check_config
from pronk_server import flag_values, speculation, vllm_flags
from pronk_server.bench.commands import commands
from pronk_server.flag_values import CacheSpelling, context_length, token_count
from pronk_server.headless import run_headless
from pronk_server.options import GRACE_SECONDS, QUEUED_TOKENS, ServerOptions

# Plain help, because rich's table cuts long flags short at 80 columns.
main = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
main.add_typer(commands)

# The epilog of the help names these, and `vllm_flags.review` reads them.
CarriedSwitch = Annotated[bool | None, Option(hidden=True)]
CarriedText = Annotated[str | None, Option(hidden=True)]


@main.callback()
def pronk() -> None:
    """An OpenAI-compatible inference server."""


command = partial(main.command, cls=vllm_flags.Command, context_settings=vllm_flags.SETTINGS, epilog=vllm_flags.HELP)


@command(
    "check", help="Check this machine, the kernels and MODEL's answers, with the flags that you will serve it with."
)
@command("serve", help="Serve MODEL over OpenAI's HTTP API. TOKENS may be written as 32k (32,000) or 32K (32,768).")
def start(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id, a folder or the name of a preset.")],
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY...",
            help="The keys that clients may use. Otherwise from PRONK_API_KEY or VLLM_API_KEY, if either is set.",
        ),
    ] = None,
    allowed_origins: Annotated[
        str, Option(metavar="JSON", help="""The sites whose pages may call, as in '["https://example.com"]'.""")
    ] = "[]",
    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help="The model's names in the API. Replies use the first.", show_default="MODEL"),
    ] = None,
    shutdown_timeout: Annotated[
        int, Option(min=0, max=86400, help="The seconds that open requests get after SIGINT or SIGTERM.")
    ] = GRACE_SECONDS,
    max_num_queued_reqs: Annotated[
        int | None,
        Option(min=1, help="The most requests that run or wait. More get a 503.", show_default="8 x max-num-seqs"),
    ] = None,
    max_num_queued_tokens: Annotated[
        int | None,
        Option(
            parser=token_count,
            metavar="TOKENS",
            help="Requests get a 503 while so many prompt tokens wait.",
            show_default="32M",
        ),
    ] = None,
    ttft_slo_ms: Annotated[
        int | None,
        Option(min=1, max=3_600_000, help="A request whose first token is predicted to take longer gets a 503."),
    ] = None,
    scheduling_policy: Annotated[
        SchedulingPolicy, Option(help="Which prompts are read first. fcfs ignores requests' priority.")
    ] = "shortest",
    max_step_ms: Annotated[
        int | None,
        Option(min=1, help="How long prompts may hold up running streams.", show_default="100 on a GPU, 500 on a CPU"),
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of MODEL on the hub.")] = None,
    download_dir: Annotated[str | None, Option(help="Where downloads are kept, in place of the hub's cache.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub id or a folder.", show_default="MODEL")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja file, or the template itself.")] = None,
    default_chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="Variables for the chat template, unless a request sets them.")
    ] = "{}",
    generation_config: Annotated[
        str, Option(help="Sampling defaults: auto for the model's, vllm for none, or a folder that has them.")
    ] = "auto",
    seed: Annotated[int | None, Option(help="Requests without a seed draw theirs from this one.")] = None,
    device: Annotated[Device, Option(help="auto is cuda if there is a Hopper GPU.")] = "auto",
    dtype: Annotated[DType, Option(help="auto is bfloat16 on a GPU and float32 on a CPU.")] = "auto",
    kv_cache_dtype: Annotated[
        CacheSpelling, Option(help="auto follows --dtype. fp8 holds nearly twice the tokens, less exactly.")
    ] = "auto",
    load_format: Annotated[LoadFormat, Option(help="dummy draws random weights.")] = "auto",
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", min=1, help="The ranks to split the model over.")
    ] = 1,
    disable_custom_all_reduce: Annotated[
        bool, Option("--disable-custom-all-reduce", help="Use NCCL alone: neither the fused all-reduce nor MegaMoE.")
    ] = False,
    enable_expert_parallel: Annotated[
        bool,
        Option(
            "--enable-expert-parallel/--no-enable-expert-parallel",
            "-ep",
            help="Give each rank some experts whole, and not a slice of each.",
        ),
    ] = False,
    nnodes: Annotated[int, Option(min=1, help="The machines that the ranks are spread over.")] = 1,
    node_rank: Annotated[int, Option(min=0, help="Which of them this is. Only node 0 serves HTTP.")] = 0,
    master_addr: Annotated[str, Option(help="The address of node 0, on a network that you trust.")] = "127.0.0.1",
    master_port: Annotated[int, Option(min=1, max=65535, help="The port at which the nodes meet there.")] = 29501,
    step_timeout: Annotated[
        int, Option(min=1, max=86400, help="The seconds that a rank may be stuck before the server fails.")
    ] = 120,
    simulate_tp: Annotated[
        int | None, Option(min=1, help="Run rank 0 of this many alone. Needs --load-format dummy.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(parser=context_length, metavar="TOKENS", help="The most tokens in a prompt and its reply.")
    ] = None,
    max_num_seqs: Annotated[int | None, Option(min=1, help="The most requests that run at once.")] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(parser=token_count, metavar="TOKENS", help="The most tokens in one step.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float, Option(min=0, max=1, help="The share of each GPU's memory to fill.")
    ] = 0.9,
    num_gpu_blocks_override: Annotated[
        int | None, Option(min=1, help="The pages in the cache, on either device.")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the work on prompts that start alike.")] = True,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Capture no CUDA graphs.")] = False,
    speculative_config: Annotated[
        list[str] | None,
        Option(
            speculation.FLAG,
            speculation.SHORT_FLAG,
            metavar="JSON",
            help=f"Draft tokens with the model's own draft layer, as in {speculation.EXAMPLE}.",
        ),
    ] = None,
    tool_call_parser: CarriedText = None,
    reasoning_parser: CarriedText = None,
    enable_auto_tool_choice: CarriedSwitch = None,
    tokenizer_mode: CarriedText = None,
    enable_chunked_prefill: CarriedSwitch = None,
    enable_prompt_tokens_details: CarriedSwitch = None,
    trust_remote_code: CarriedSwitch = None,
    headless: CarriedSwitch = None,
    kv_transfer_config: CarriedText = None,
    block_size: Annotated[int | None, Option(hidden=True)] = None,
    data_parallel_size: Annotated[int, Option("--data-parallel-size", "-dp", hidden=True)] = 1,
    pipeline_parallel_size: Annotated[int, Option("--pipeline-parallel-size", "-pp", hidden=True)] = 1,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("pronk_server", "pronk_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        vllm_flags.review(context.params)
        dtype, cache_dtype = flag_values.number_formats(dtype, kv_cache_dtype)
        drafts, backoff = speculation.read(speculative_config, model)
        config = EngineConfig(
            model=model,
            revision=revision,
            download_dir=download_dir,
            device=device,
            dtype=dtype,
            kv_cache_dtype=cache_dtype,
            load_format=load_format,
            tensor_parallel_size=tensor_parallel_size,
            enable_expert_parallel=enable_expert_parallel,
            disable_custom_all_reduce=disable_custom_all_reduce,
            simulate_tp=simulate_tp,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            num_gpu_blocks_override=num_gpu_blocks_override,
            block_size=block_size,
            enable_prefix_caching=enable_prefix_caching,
            enforce_eager=enforce_eager,
            seed=seed,
            scheduling_policy=scheduling_policy,
            max_step_ms=max_step_ms,
            step_timeout=step_timeout,
            nnodes=nnodes,
            node_rank=node_rank,
            master_addr=master_addr,
            master_port=master_port,
            num_speculative_tokens=drafts,
            speculative_backoff=backoff,
        )
        check_config(config)
        checking = context.command.name == "check"
        if node_rank and not checking:
            return run_headless(config, shutdown_timeout)
        options = ServerOptions(
            names=tuple(filter(None, served_model_name or ())),
            api_keys=flag_values.api_keys(api_key),
            allowed_origins=flag_values.origins(allowed_origins),
            shutdown_timeout=shutdown_timeout,
            max_num_queued_reqs=max_num_queued_reqs,
            max_num_queued_tokens=max_num_queued_tokens or QUEUED_TOKENS,
            ttft_slo_ms=ttft_slo_ms,
            tokenizer=tokenizer,
            chat_template=None if chat_template is None else flag_values.chat_template(chat_template),
            template_kwargs=flag_values.template_kwargs(default_chat_template_kwargs),
            generation_config=generation_config,
        )
        with _listen(*(("127.0.0.1", 0) if checking else (host, port))) as listener:
            # These imports take seconds, which neither --help, a bad flag nor a port in use should wait for.
            if checking:
                from pronk_server.check.report import run
            else:
                from pronk_server.lifecycle import run

            run(config, options, listener)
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
