"""Schemas, ways to run the parser, and tokenizers with each family's markers."""

import json
from functools import cache
from typing import NamedTuple

import llguidance
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from pronk_server.markup.expected import Tool
from pronk_server.markup.grammar import reply_grammar
from pronk_server.markup.parser import ReplyParser
from pronk_server.markup.syntax import SYNTAXES

DSML, MINIMAX = "\uff5cDSML\uff5c", "]<]minimax[>["
ADDED_TOKENS = {
    "glm": "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    "minimax": f"<mm:think> </mm:think> <tool_call> </tool_call> {MINIMAX}",
    "deepseek": f"<think> </think> {DSML}",
    "granite": "<|tool_call|>",
    "plain": "<think> </think> <tool_call> </tool_call>",
}
EOS = 0

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def strict_record(**properties):
    return record(properties, **properties) | {"additionalProperties": False}


def array(items, **constraints):
    return {"type": "array", "items": items, **constraints}


FIND = Tool("find", record(sku=STRING, max=INTEGER, tags=array(STRING)))
TOOLS = (FIND, Tool("get", record()), Tool("get_all", record()), Tool("shell", record(["command"], command=STRING)))


def spell(family, text):
    """`text` with the family's namespace token in place of each section sign."""
    return text.replace("§", MINIMAX if family == "minimax" else DSML)


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, str], ...] = ()

    def decoded(self):
        return self.reasoning, self.content, [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(family, expected, pieces, cut=False):
    parser = ReplyParser(SYNTAXES[family], expected)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut)
    text, calls = {"reasoning": "", "content": ""}, []
    for kind, piece in events:
        assert piece
        if kind == "call":
            calls.append([piece, ""])
        elif kind == "arguments":
            calls[-1][1] += piece
        else:
            text[kind] += piece
    return Reply(text["reasoning"], text["content"], tuple(map(tuple, calls)))


def parse_cut_everywhere(family, expected, text, cut=False):
    """The reply, after checking that it is the same whole, a character at a time, and in any two pieces."""
    whole = parse(family, expected, [text], cut)
    assert parse(family, expected, text, cut) == whole
    for at in range(len(text) + 1):
        assert parse(family, expected, [text[:at], text[at:]], cut) == whole, (text[:at], text[at:])
    return whole


class Vocabulary:
    """Bytes, some words that span lexemes or look like markup, and perhaps the family's added tokens."""

    def __init__(self, family, added):
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = ["null", "true", "42", '"}', '",', '":', "</", "><", "item", "invoke", "\n\n", "[]", "{}", "é"]
        words += [marker[1:] for marker in SYNTAXES[family].markers] + [MINIMAX[1:] + "</", DSML[1:]]
        tokens = ["<eos>", *sorted(byte_level.alphabet()), *(byte_level.pre_tokenize_str(w)[0][0] for w in words)]
        self.encoder = Tokenizer(models.BPE({token: id for id, token in enumerate(dict.fromkeys(tokens))}, []))
        self.encoder.pre_tokenizer, self.encoder.decoder = byte_level, decoders.ByteLevel()
        self.encoder.add_special_tokens(["<eos>"])
        self.encoder.add_tokens([AddedToken(token) for token in ADDED_TOKENS[family].split() if added])
        self.tokenizer = llguidance.LLTokenizer(self.encoder.to_str(), eos_token=EOS, slices=[])
        added_tokens = self.encoder.get_added_tokens_decoder().items()
        self.special = {token.content: id for id, token in added_tokens if self.tokenizer.is_special_token(id)}
        self.syntax = SYNTAXES[family]
        self.bytes = [self.tokenizer.decode_bytes([id]) for id in range(self.tokenizer.vocab_size)]
        # Even odds would spend the whole walk inside the first string.
        odds = [8 if len(text) > 1 or text in b'<>"]},/' else 1 if text.isalnum() else 0.1 for text in self.bytes]
        self.odds = np.array(odds)
        self.odds[[id for id, _ in added_tokens]] = 100

    def matcher(self, expected):
        grammar = reply_grammar(self.syntax, expected, self.special)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, expected, text):
        matcher, tokens = self.matcher(expected), self.encoder.encode(text).ids
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, matcher, rng, limit=1500):
        """The text of random tokens that the masks allow, or None if it goes on too long."""
        matcher, text = matcher.deep_copy(), b""
        for _ in range(limit):
            odds = (self.odds * np.frombuffer(matcher.compute_logit_bias(), np.uint8)).cumsum()
            assert not matcher.is_error(), (text, matcher.get_error())
            token = int(odds.searchsorted(rng.random() * odds[-1], side="right"))
            if token == EOS:
                return text.decode()
            assert matcher.consume_token(token), (text, matcher.get_error())
            text += self.bytes[token]
        return None


vocabulary = cache(Vocabulary)
