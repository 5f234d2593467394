"""A bound on the JSON that a template walks. Indenting or recursing costs depth times size, and in Python."""

from pronk_server.chat_schema import MAX_JSON_DEPTH, MAX_JSON_VALUES
from pronk_server.errors import ApiError


class JsonBudget:
    def __init__(self) -> None:
        self._left = MAX_JSON_VALUES

    def spend(self, value: object, param: str) -> None:
        level = [value]
        for _ in range(MAX_JSON_DEPTH):
            containers = [
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            ]
            self._left -= sum(map(len, containers))
            if self._left < 0:
                message = f"With `{param}`, schemas and arguments have more values than the limit of {MAX_JSON_VALUES}."
                raise ApiError(message, param)
            level = [each for container in containers for each in container]
            if not level:
                return
        raise too_deep(param)


def too_deep(param: str) -> ApiError:
    return ApiError(f"`{param}` is nested deeper than the limit of {MAX_JSON_DEPTH} levels.", param)
