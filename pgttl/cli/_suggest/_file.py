"""Suggestions as a policy file, with the evidence in comments."""

import textwrap
from collections import Counter

from pgttl._errors import printable
from pgttl.cli._suggest import _words
from pgttl.cli._suggest._catalog import Catalog, Reference, Table
from pgttl.cli._suggest._sampling import AGES_IN_DAYS, Share, Suggestion
from pgttl.cli._suggest._words import Meaning

_WIDTH = 79
Entry = dict[str, str | list[str] | bool]


def write(catalog: Catalog, suggestions: list[Suggestion], unread: dict[str, str]) -> str:
    names = Counter([*catalog.policy_names, *(each.table.name for each in suggestions)])
    ready: list[str] = []
    undecided: list[str] = []
    for each in sorted(suggestions, key=lambda each: -_gain(each).bytes):
        name = each.table.name if names[each.table.name] == 1 else each.table.relation
        (undecided if _doubts(each) else ready).append(_section(each, name, catalog))
    parts = [
        _comment(
            f"Tables of {catalog.database} with no policy: {len(catalog.tables):,}. Of those,"
            f" {len(suggestions):,} may need one, to judge by names and samples."
        )
    ]
    if suggestions:
        parts[0] += _comment(
            'Every policy here is paused. Read and edit it, then run "pgttl apply FILE",'
            ' "pgttl preview" and "pgttl resume POLICY". Sizes include indexes. Vacuum frees the'
            " space for new rows; the files seldom shrink."
        )
    parts += ready
    if undecided:
        parts += [_comment("The rest need a decision of yours, so they are commented out.")]
    parts += undecided
    parts += [_comment(f"{table} could not be read: {why}") for table, why in unread.items()]
    return "\n".join(parts)


def _gain(suggestion: Suggestion) -> Share:
    return suggestion.older_than[0 if suggestion.deadline.meaning == Meaning.EXPIRY else 30]


def _doubts(suggestion: Suggestion) -> list[str]:
    deadline, table = suggestion.deadline, suggestion.table
    doubts = {
        "Choose how long to keep them, and put that in after.": deadline.meaning != Meaning.EXPIRY,
        "Rows like these are often wanted after they expire. Add an after, or leave them be.": (
            deadline.meaning == Meaning.EXPIRY and _words.is_lasting(table.name)
        ),
        "Some values read as times before 1980, and would go at once. They may be in another"
        ' unit, or mean "never".': suggestion.has_implausible_times and not deadline.is_native,
        "Only the table's owner can declare this.": not table.is_owned,
    }
    return [doubt for doubt, applies in doubts.items() if applies]


def _section(suggestion: Suggestion, name: str, catalog: Catalog) -> str:
    deadline, table, scope = suggestion.deadline, suggestion.table, list(suggestion.scope)
    notes = list(deadline.notes)
    entry: Entry = {"relation": table.relation, "name": name, **deadline.arguments}
    if deadline.meaning != Meaning.EXPIRY:
        entry["after"] = "HOW LONG"
    if scope:
        notes.append("only_when is a guess, which leaves out rows that may still be in use.")
    if suggestion.has_implausible_times and deadline.is_native:
        column = next(c for c in table.columns if c.name == deadline.title)
        scope.append(f"{column.quoted} >= '1980-01-01 00:00Z'")
        notes.append('Some times are before 1980. They may mean "never", so only_when keeps them.')
    if scope:
        entry["only_when"] = " AND ".join(scope)
    if suggestion.keeping_flags:
        entry["unless"] = " OR ".join(f"{flag} IS TRUE" for flag in suggestion.keeping_flags)
    children, advice = _dependents(table, catalog.references)
    if children:
        entry["children"] = children
    entry["paused"] = True
    doubts = _doubts(suggestion)
    lines = ["[[policy]]", *(f"{key} = {_toml(item)}" for key, item in entry.items())]
    return (
        _evidence(suggestion)
        + "".join(map(_comment, notes + advice + doubts))
        + "".join(f"{'# ' if doubts else ''}{line}\n" for line in lines)
    )


def _evidence(suggestion: Suggestion) -> str:
    def amount(share: Share) -> str:
        rows = round(float(f"{share.rows:.2g}") if suggestion.is_sampled else share.rows)
        about = "about " if suggestion.is_sampled else ""
        return f"{about}{rows:,} {'row' if rows == 1 else 'rows'}, {_size(share.bytes)}"

    title, oldest = suggestion.deadline.title, suggestion.oldest_days
    sampled = " (sampled)" if suggestion.is_sampled else ""
    text = _comment(f"{suggestion.table.relation}: {amount(suggestion.whole)}{sampled}.")
    if suggestion.deadline.meaning == Meaning.EXPIRY:
        text += _comment(f"To gain: {amount(_gain(suggestion))}, where {title} has passed.")
    else:
        text += _comment(f"Ages by {title}:")
        for days in AGES_IN_DAYS[1:]:
            text += f"#   over {days:>3} days: {amount(suggestion.older_than[days])}\n"
    if oldest is not None and oldest >= 1:
        text += _comment(f"The oldest time seen is {oldest:,.0f} days back.")
    return text


def _dependents(
    table: Table, references: dict[str, list[Reference]]
) -> tuple[list[str], list[str]]:
    """The tables that are plainly parts of this one, and a sentence on each other reference."""
    children, advice, going = [], [], [table.relation]
    for parent in going:
        for key in references.get(parent, []):
            if key.child in going:
                continue
            if key.cascades:
                going.append(key.child)
                advice.append(f"ON DELETE CASCADE takes rows of {key.child} too.")
            elif not key.nullable and _words.is_part_of(key.child_name, table.name):
                going.append(key.child)
                children.append(key.child)
                advice.append(f"Rows of {key.child} would block these, so children takes them too.")
            elif key.nullable:
                advice.append(
                    f"Rows of {key.child} block those that they refer to. To clear the reference,"
                    f" add set_null = {_toml([f'{key.child}.{key.nullable[-1]}'])}."
                )
            else:
                advice.append(
                    f"Rows of {key.child} block those that they refer to. To delete them too, list"
                    " that table in children."
                )
    return children, list(dict.fromkeys(advice))


def _size(count: float) -> str:
    for unit in ("kB", "MB", "GB"):
        count /= 1024
        if count < 1000 or unit == "GB":
            break
    return f"{count:,.{1 if 0 < count < 10 else 0}f} {unit}"


def _comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), _WIDTH - 2, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def _toml(item: str | list[str] | bool) -> str:
    """Escapes all that does not print, so that no name can end its line or steer a terminal."""
    if isinstance(item, bool):
        return str(item).lower()
    if isinstance(item, list):
        return f"[{', '.join(map(_toml, item))}]"
    escaped = item.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'
