"""Moves what a template would leave out to where it will show. Each function changes the turns in place."""

from itertools import groupby, takewhile

from pronk_server.prompts.spelling import Spelling
from pronk_server.prompts.template import Turn, paragraphs

_MOVED = "moved"  # marks a turn that has become the user's


def separate_reasoning(turns: list[Turn], tags: tuple[str, ...]) -> None:
    """Some clients send reasoning back at the start of the content, between its tags.

    Templates look for it only if `reasoning_content` is absent, and then lose text around tags that are merely quoted.
    """
    opening, closing = tags
    for turn in turns:
        if turn["role"] == "assistant" and "reasoning_content" not in turn:
            turn["reasoning_content"] = ""
            if (content := turn["content"].lstrip()).startswith(opening):
                reasoning, _, content = content.removeprefix(opening).partition(closing)
                turn |= {"reasoning_content": reasoning, "content": content.lstrip("\n")}


def spell_reasoning(turns: list[Turn]) -> None:
    """Without tags, which a model that does not reason would copy into its replies."""
    for turn in turns:
        turn["content"] = paragraphs(turn.pop("reasoning_content", ""), turn["content"])


def spell_names(turns: list[Turn]) -> None:
    """A lone assistant's name is the model's own, and would teach it to begin every reply with it."""
    several = len({turn["name"] for turn in turns if turn["role"] == "assistant" and "name" in turn}) > 1
    for turn in turns:
        if "name" in turn and (turn["role"] in ("system", "user") or (turn["role"] == "assistant" and several)):
            turn["content"] = f"{turn.pop('name')}: {turn['content']}"


def spell_calls(turns: list[Turn], spelling: Spelling) -> None:
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            turn["content"] = paragraphs(turn["content"], spelling.calls([call["function"] for call in calls]))
        elif turn["role"] == "tool":
            turn |= {"role": spelling.result_role, "content": spelling.result.format(turn["content"]), _MOVED: True}


def add_to_system(turns: list[Turn], text: str) -> None:
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": ""})
    turns[0]["content"] = paragraphs(turns[0]["content"], text)


def gather_system(turns: list[Turn], *, keep_first: bool) -> None:
    """Joins the leading system messages, and gives the others to the user.

    Moving those to the top instead would lose their place in the conversation, and the cached prefix with it.
    """
    leading = [turn["content"] for turn in takewhile(lambda turn: turn["role"] == "system", turns)]
    if leading:
        turns[: len(leading)] = [turns[0] | {"content": paragraphs(*leading)}]
    for turn in turns[1 if keep_first else 0 :]:
        if turn["role"] == "system":
            turn |= {"role": "user", _MOVED: True}


def join_moved(turns: list[Turn]) -> None:
    """Templates may insist that roles alternate, so a turn given to the user joins its neighbours."""
    joined: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        moved = [turn.pop(_MOVED, False) for turn in run]
        if role == "user" and any(moved):
            run = [{"role": "user", "content": paragraphs(*(turn["content"] for turn in run))}]
        joined += run
    turns[:] = joined
