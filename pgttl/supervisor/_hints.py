"""What a notification says about a policy. Anyone can send one, so none of it is trusted."""

import re
from typing import Literal, NamedTuple

EVERY_POLICY = 0

_HINT = re.compile(r"change ([0-9]{1,18})|write ([0-9]{1,18})(?: (.*))?", re.DOTALL)
_SPAN = re.compile(r"(-?[0-9]{1,19}) (-?[0-9]{1,19})")
_MOST_SPANS = 100


class Span(NamedTuple):
    """A closed range of deadlines, in the database's own terms."""

    low: int
    high: int


ANYWHERE = Span(-(2**63), 2**63 - 1)


class Hint(NamedTuple):
    policy_id: int
    cause: Literal["write", "change"]
    span: Span = ANYWHERE


def hint_in(payload: str) -> Hint | None:
    if not (found := _HINT.fullmatch(payload)):
        return None
    if found[1]:
        return Hint(int(found[1]), "change")
    return Hint(int(found[2]), "write", _span_in(found[3] or ""))


def _span_in(text: str) -> Span:
    """A write that does not say where, or says it badly, may be anywhere."""
    if found := _SPAN.fullmatch(text):
        span = Span(int(found[1]), int(found[2]))
        if ANYWHERE.low <= span.low <= span.high <= ANYWHERE.high:
            return span
    return ANYWHERE


class Written:
    """Where a policy's table has been written. It may grow wider than that, but never narrower."""

    def __init__(self) -> None:
        self._spans: set[Span] = set()

    def add(self, span: Span) -> None:
        self._spans.add(span)
        if len(self._spans) > _MOST_SPANS:
            self._spans = {Span(min(self._spans).low, max(each.high for each in self._spans))}

    def absorb(self, other: "Written") -> None:
        for span in other._spans:
            self.add(span)

    def as_multirange(self) -> str | None:
        """The text of an int8multirange, or None if nothing was written."""
        return "{" + ",".join(map(_as_range, sorted(self._spans))) + "}" if self._spans else None


def _as_range(span: Span) -> str:
    """The ends of bigint are left open: a range that includes the largest would overflow."""
    low = "(" if span.low == ANYWHERE.low else f"[{span.low}"
    high = ")" if span.high == ANYWHERE.high else f"{span.high}]"
    return f"{low},{high}"
