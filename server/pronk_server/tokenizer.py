"""Text to tokens and back, and the chat template. Safe to use from several threads."""

import inspect
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import tokenizers
from jinja2 import TemplateSyntaxError

from pronk_engine import StartupError
from pronk_server.errors import ApiError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the bytes of part of a character decode to
_TEXT_FILES = re.compile(r"(config|tokenizer.*|special_tokens_map|added_tokens|vocab)\.json|chat_template\.jinja")

# Byte-level vocabularies spell a visible byte as itself, and the others as the characters from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Tokenizer:
    def __init__(self, pretrained: "TokenizersBackend") -> None:
        self._pretrained = pretrained
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        vocabulary = self.backend.get_vocab()
        self.ids = frozenset(vocabulary.values())
        special = {token for token, added in self.backend.get_added_tokens_decoder().items() if added.special}
        self.ordinary_ids = self.ids - special
        self.longest_token = max(map(len, vocabulary))  # no token stands for more characters than this
        self.eos_token_id: int | None = pretrained.eos_token_id
        # Some decoders drop the space at the start of a text, so what continues one is decoded after a letter.
        self.letter = self.encode("a", add_special_tokens=False)
        self._letter_length = len(self.decode(self.letter))
        self.has_template = bool(pretrained.chat_template)
        # These would reach transformers instead of the template, and one of them replaces the template. A special
        # token is repeated for every message, so a long one would multiply the prompt's length.
        options = inspect.signature(pretrained.apply_chat_template).parameters
        self.reserved_variables = frozenset({*options, *pretrained.special_tokens_map} - {"documents"})

    @classmethod
    def load(cls, folder: Path, template: str | None = None) -> Self:
        """`template` is the text of a chat template that replaces the checkpoint's."""
        # transformers takes seconds to import, which the engine spends starting.
        from transformers import AutoTokenizer, TokenizersBackend

        with TemporaryDirectory(prefix="pronk-") as mirror:
            _mirror(folder, Path(mirror))
            try:
                pretrained = AutoTokenizer.from_pretrained(mirror, trust_remote_code=False)
            except Exception as error:  # tokenizers raises nothing narrower
                reason = " ".join(str(error).replace(mirror, str(folder)).split())
                raise StartupError(f"Cannot load the tokenizer in {folder}: {reason}") from error
        if not isinstance(pretrained, TokenizersBackend):
            raise StartupError(f"The tokenizer in {folder} has no tokenizer.json. Name another with --tokenizer.")
        if template is not None:
            pretrained.chat_template = template.removeprefix("\N{BYTE ORDER MARK}")
            if not pretrained.chat_template.strip():
                raise StartupError("The chat template given with --chat-template is empty.")
        try:
            # This compiles the template, which the first request would otherwise wait for.
            pretrained.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except TemplateSyntaxError as error:
            origin = f"in {folder}" if template is None else "given with --chat-template"
            raise StartupError(f"The chat template {origin} is broken at line {error.lineno}: {error}") from error
        except Exception:
            pass  # there may be no template, or one that refuses this message
        return cls(pretrained)

    # Only the batch calls release the GIL, which the event loop needs during a long text.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        """Special tokens are spelled out, and unknown ids decode to nothing."""
        return str(self.backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def token_bytes(self, token: int) -> bytes:
        """What a known token adds to a text, which may be part of a character."""
        text: str = self.backend.decode([*self.letter, token], skip_special_tokens=False)[self._letter_length :]
        if _INCOMPLETE in text:
            spelling = self.backend.id_to_token(token) or ""
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()

    def apply_template(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """`variables` includes `tools` and `add_generation_prompt`."""
        if not self.has_template:
            raise ApiError("This model's tokenizer has no chat template. Use /v1/completions.", "messages")
        try:
            prompt = self._pretrained.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise ApiError(f"The chat template refused the request: {error!s:.500}", "messages") from None
        return str(prompt)


def _mirror(folder: Path, mirror: Path) -> None:
    """transformers refuses a byte-order mark in JSON, and puts one in a template at the start of every prompt."""
    for file in folder.iterdir():
        if not _TEXT_FILES.fullmatch(file.name):
            (mirror / file.name).symlink_to(file.absolute())
            continue
        try:
            text = file.read_text("utf-8-sig")
            if file.suffix == ".json":
                json.loads(text)  # transformers' own message does not say which file is malformed
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {file}: {error}.") from error
        (mirror / file.name).write_text(text, "utf-8")
