"""/v1/chat/completions: messages in, an assistant's message out."""

from pronk_server.chat_schema import ChatBody, ContentPart, Message
from pronk_server.choice import Delta
from pronk_server.errors import ApiError
from pronk_server.job import Job, Json, unsupported
from pronk_server.logprobs import chat_logprobs
from pronk_server.service import Service


class ChatJob(Job):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_param = "messages"
    continues_prompt = False
    default_max_tokens = None

    def __init__(self, service: Service, raw: bytes) -> None:
        body = service.parse(raw, ChatBody)
        _refuse_unsupported(body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        messages = [_for_template(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
        text = service.tokenizer_for("messages").render(messages, body.chat_template_kwargs or {})
        prompt = service.encode_prompt(text, "messages", add_special_tokens=False)
        super().__init__(service, body, [prompt], logprobs=(body.top_logprobs or 0) if body.logprobs else None)

    def preamble(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self.body.return_token_ids else {}

    def opening_choices(self) -> list[Json]:
        # The SDK's stream helper needs choices to first appear in order, and doubles a first chunk's logprobs.
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": choice.index} | opening for choice in self.choices]

    def chunk_choice(self, delta: Delta) -> Json:
        return self._choice([delta], delta={"content": delta.text} if delta.text else {})

    def reply_choice(self, deltas: list[Delta]) -> Json:
        content = "".join(delta.text for delta in deltas)
        return self._choice(deltas, message={"role": "assistant", "content": content, "refusal": None})

    def _choice(self, deltas: list[Delta], **message: Json) -> Json:
        last = deltas[-1]
        choice: Json = {"index": last.index, **message, "logprobs": None, "finish_reason": last.finish_reason}
        if last.logprobs:
            positions = ((each.token, each.logprobs) for each in deltas if each.token is not None and each.logprobs)
            choice["logprobs"] = chat_logprobs(self.service.tokenizer, positions)
        if self.body.return_token_ids:
            choice["token_ids"] = [each.token for each in deltas if each.token is not None]
        return choice


def _refuse_unsupported(body: ChatBody) -> None:
    if body.tools:
        raise unsupported("Tool calling", "tools")
    if body.functions:
        raise unsupported("Tool calling", "functions")
    if body.tool_choice not in (None, "none", "auto"):
        raise unsupported("Tool calling", "tool_choice")
    if body.reasoning_effort is not None:
        raise unsupported("Reasoning", "reasoning_effort")


def _for_template(message: Message, param: str) -> dict[str, str]:
    if message.role in ("tool", "function") or message.tool_calls or message.function_call:
        raise unsupported("Tool calling", param)
    if message.reasoning or message.reasoning_content:
        raise unsupported("Reasoning", f"{param}.{'reasoning' if message.reasoning else 'reasoning_content'}")
    content = message.content
    if content is None:
        raise ApiError(f"`{param}.content` is required.", f"{param}.content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{param}.content[{index}]") for index, part in enumerate(content))
    # Open models' templates know OpenAI's developer by its older name.
    result = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return result | {"name": message.name} if message.name else result


def _text_of(part: ContentPart, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise ApiError(f"This model reads text only, but `{param}` has the type `{part.type:.50}`.", param)
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise ApiError(f"`{param}.{part.type}` is required.", f"{param}.{part.type}")
    return text
