"""Loads the engine and, meanwhile, the tokenizer."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from pronk_engine import Engine, EngineConfig, StartupError
from pronk_engine.hub import fetch_metadata
from pronk_server.options import ServerOptions
from pronk_server.progress import show_progress
from pronk_server.prompts import Prompter, family_of
from pronk_server.sampling import SamplingDefaults
from pronk_server.service import Service
from pronk_server.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load_service(config: EngineConfig, options: ServerOptions, stack: ExitStack) -> Service:
    """The engine is left for `stack` to close."""
    folder = fetch_metadata(config.model, config.revision, config.download_dir)
    defaults = SamplingDefaults.choose(options.generation_config, folder)
    tokenizer_folder = _find_tokenizer(folder, config, options)
    family = family_of(folder, config.model)
    name, *aliases = options.names or (config.model,)
    with ThreadPoolExecutor(1) as pool, show_progress() as show, ExitStack() as starting:
        loading = pool.submit(_load_tokenizer, tokenizer_folder, family, options)

        def progress(stage: str, done: int, total: int) -> None:
            if loading.done():
                loading.result()  # a broken tokenizer ends the start now, not after the weights have loaded
            show(stage, done, total)

        engine = starting.enter_context(Engine(config, progress))
        tokenizer, prompter = loading.result()
        service = Service(name, config, engine, tokenizer, defaults, prompter, aliases)
        stack.push(starting.pop_all())  # only now, so that the engine is told of a start that fails
        return service


def _load_tokenizer(
    folder: Path | None, family: str, options: ServerOptions
) -> tuple[Tokenizer | None, Prompter | None]:
    if folder is None:
        return None, None
    tokenizer = Tokenizer.load(folder, options.chat_template)
    return tokenizer, Prompter(tokenizer, family, options.template_kwargs)


def _find_tokenizer(model_folder: Path | None, config: EngineConfig, options: ServerOptions) -> Path | None:
    source = options.tokenizer
    # The revision is the model's, and means nothing in another repository.
    folder = model_folder if source in (None, config.model) else fetch_metadata(str(source), None, config.download_dir)
    if folder and any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return folder
    if source is not None:
        raise StartupError(f"--tokenizer {source} has no tokenizer.json.")
    if options.chat_template is not None:
        raise StartupError("--chat-template needs a tokenizer, and the model has none. Name one with --tokenizer.")
    log.info("The model has no tokenizer, so prompts must be token ids; --tokenizer names one")
    return None
