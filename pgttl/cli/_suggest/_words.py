"""What names say. Only known words count, so a birth date or a password's expiry is no deadline."""

import re
from enum import IntEnum


class Meaning(IntEnum):
    """What a time says of its row, the surest first."""

    EXPIRY = 0
    ENDING = 1
    CREATION = 2


def _listed(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLERS = _listed(
    "at on date time datetime timestamp dt ts utc gmt epoch unix s sec secs seconds ms millis us ns"
    " is was row record"
)
_MEANINGS = {
    Meaning.EXPIRY: _listed(
        "expire expires expired expiry expiration exp ttl expiresat expireat valid_until good_until"
        " not_after not_valid_after keep_until retain_until delete delete_after purge purge_after"
    ),
    Meaning.ENDING: _listed(
        "deleted removed discarded trashed revoked archived closed resolved finished finalized"
        " completed done processed consumed cancelled canceled delivered sent"
    ),
    Meaning.CREATION: _listed(
        "created creation create inserted added logged recorded received occurred happened emitted"
        " enqueued queued captured collected measured observed action event attempt attempted"
    ),
}
# These rows are still wanted after a date that they hold.
_LASTING = _listed(
    "user account customer client member membership person people employee patient profile tenant"
    " organization organisation company team product item inventory stock batch lot medication card"
    " passport document license licence permit certificate contract lease policy warranty plan"
    " subscription order invoice payment transaction price rate domain application project"
)
_PASSING = re.compile(
    r"(log|logentry|event|audit|trail|history|histories|revision|message|notification|job|task"
    r"|queue|outbox|inbox|deliver(y|ie)|webhook|attempt|request|session|token|cache|metric|reading"
    r"|measurement|sample|trace|span|visit|click|view|activit(y|ie)|error|email|run|result)s?"
)
STATUS_COLUMNS = _listed("status state")
# A row in one of these states is done with.
FINISHED = _MEANINGS[Meaning.ENDING] | _listed(
    "complete succeeded success successful failed failure dead expired suppressed rejected skipped"
)
# And in one of these it came to nothing, if its time ran out.
UNTAKEN = _listed("pending open new created active issued invited sent unused reserved expired")
KEEPING = _listed(
    "hold held legal_hold litigation_hold keep keep_forever retain pinned permanent protected"
)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _singular(word: str) -> str:
    return re.sub(r"(?<=ch|sh|ss)es$|(?<!s)s$", "", re.sub(r"ies$", "y", word))


def gist(column: str, table: str) -> str:
    """A column's name without what adds nothing: "expires" for sessions.session_expires_at."""
    telling = [word for word in _words(column) if word not in _FILLERS]
    of_table = {_singular(word) for word in _words(table)}
    while len(telling) > 1 and _singular(telling[0]) in of_table:
        del telling[0]
    return "_".join(telling)


def meaning_of(column: str, table: str) -> Meaning | None:
    said = gist(column, table)
    for meaning, known in _MEANINGS.items():
        if said in known:
            return meaning
    # Such as "ts", or visits.visit_time.
    says_only_when = not said or said in map(_singular, _words(table))
    return Meaning.CREATION if says_only_when and is_passing(table) else None


def is_lasting(table: str) -> bool:
    words = [_singular(word) for word in _words(table)]
    return bool(words) and words[-1] in _LASTING and not {"cache", "cart"} & set(words)


def is_passing(table: str) -> bool:
    return any(_PASSING.fullmatch(word) for word in _words(table)[-2:]) and not is_lasting(table)


def is_part_of(child: str, parent: str) -> bool:
    """As order_lines is of orders."""
    stem = [_singular(word) for word in _words(parent)]
    return bool(stem) and [_singular(word) for word in _words(child)][: len(stem)] == stem
