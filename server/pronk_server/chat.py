"""/v1/chat/completions: messages in, an assistant's message out."""

from pronk_server.chat_schema import ChatBody
from pronk_server.choice import Delta
from pronk_server.errors import ApiError
from pronk_server.formats import content_schema
from pronk_server.job import Job, Json
from pronk_server.logprobs import chat_logprobs
from pronk_server.markup.parser import ReplyParser
from pronk_server.message import Message
from pronk_server.service import Service


class ChatJob(Job):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_param = "messages"
    continues_prompt = False
    default_max_tokens = None

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        formats = service.formats_for("messages")
        schema = content_schema(body)
        text, thinking = formats.prompter.render(body)
        expected = body.expected(thinking, schema)
        if expected.enforced and body.continue_final_message and body.messages[-1].content:
            message = "An enforced format starts at the reply's beginning, so `continue_final_message` cannot apply."
            raise ApiError(message, "continue_final_message")
        super().__init__(
            service,
            body,
            [service.encode_prompt(text, "messages", add_special_tokens=False)],
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            grammar=formats.grammar(expected),
            printed=formats.printed_ids,
        )
        self._messages = [Message(ReplyParser(formats.syntax, expected)) for _ in self.choices]

    @property
    def reasoning_tokens(self) -> int:
        return sum(message.reasoning_tokens for message in self._messages)

    def preamble(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self.body.return_token_ids else {}

    def opening_choices(self) -> list[Json]:
        # The SDK's stream helper needs choices to first appear in order, and doubles a first chunk's logprobs.
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": choice.index} | opening for choice in self.choices]

    def chunk_choice(self, delta: Delta) -> Json:
        return self._choice([delta], delta=self._messages[delta.index].part(delta))

    def reply_choice(self, deltas: list[Delta]) -> Json:
        return self._choice(deltas, message=self._messages[deltas[0].index].whole(deltas))

    def _choice(self, deltas: list[Delta], **message: Json) -> Json:
        last = deltas[-1]
        finish_reason = last.finish_reason and self._messages[last.index].finish_reason(last)
        choice: Json = {"index": last.index, **message, "logprobs": None, "finish_reason": finish_reason}
        if last.logprobs:
            positions = ((each.token, each.logprobs) for each in deltas if each.token is not None and each.logprobs)
            choice["logprobs"] = chat_logprobs(self.service.tokenizer, positions)
        if self.body.return_token_ids:
            choice["token_ids"] = [each.token for each in deltas if each.token is not None]
        return choice
