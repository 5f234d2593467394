"""Looks for the highest rate at which enough requests meet their targets."""

from pronk_server.bench.result import Search

MAX_TRIES = 12
_PRECISION = 1.05


def next_rate(search: Search, rate: float, met_share: float) -> float | None:
    """Notes how `rate` did. Doubles or halves until the answer is bracketed, and then bisects. None when done."""
    if met_share >= search.attainment:
        search.best_rate = rate
    else:
        search.failed_rate = rate
    if search.failed_rate is None:
        return rate * 2
    if search.best_rate is None:
        return rate / 2
    if search.failed_rate <= search.best_rate * _PRECISION:
        return None
    return float(f"{(search.best_rate * search.failed_rate) ** 0.5:.3g}")


def verdict(search: Search) -> str:
    goal = f"{search.attainment * 100:g}% of requests met the targets"
    if search.best_rate is None and search.failed_rate is None:
        return "The search was stopped before it had judged a rate."
    if search.best_rate is None:
        return f"At no rate tried had {goal}."
    if search.failed_rate is None:
        return f"At every rate tried, up to {search.best_rate:g}/s, {goal}."
    return f"The highest rate at which {goal} is {search.best_rate:g}/s. They missed at {search.failed_rate:g}/s."
