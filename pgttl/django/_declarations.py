"""From a model's Policy to the SQL that declares it: fields become columns, and models tables."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db import router
from django.db.models import Q
from django.db.models.sql import Query

from pgttl import _statements
from pgttl._errors import UsageError
from pgttl._names import SETTINGS
from pgttl._statements import identifier
from pgttl.django._policy import Policy
from pgttl.django._relations import follow_on_delete, table_of

CONDITIONS = ("only_when", "unless", "due_when")
FIELD_LISTS = ("per", "order_by", "capture")


@dataclass(frozen=True)
class Declaration:
    table: str
    arguments: dict[str, object]  # with the settings
    columns: dict[tuple[str, str], str]  # the type of each that it may use, by table and name

    def sql(self, earlier: "Declaration | None" = None) -> str:
        """Leaves a pause and the settings as they are, but for those that the model changes."""
        was = earlier.arguments if earlier else {}
        given = dict.fromkeys(key for key in was if key in SETTINGS) | self.arguments
        for key in (*SETTINGS, "paused"):
            if given.get(key) == was.get(key):
                given.pop(key, None)
        return _statements.create_policy(self.table, given | {"replace": True})


def _column(model: Any, name: str) -> str | None:
    for field in model._meta.local_concrete_fields:
        if name in (field.name, field.attname) or (name == "pk" and field.primary_key):
            return str(field.column)
    return None


def _condition_sql(model: Any, condition: Q, connection: Any) -> str:
    query = Query(model, alias_cols=False)
    where = query.build_where(condition)
    text, parameters = where.as_sql(query.get_compiler(connection=connection), connection)
    return str(connection.ops.compose_sql(text, parameters))


def _term_sql(model: Any, term: str) -> str:
    column = _column(model, term.removeprefix("-"))
    return identifier(column) + " DESC" * term.startswith("-") if column else term


def _table_sql(apps: Any, name: str) -> str:
    """From a model's label, or else a table's name."""
    with suppress(LookupError, ValueError):
        return table_of(apps.get_model(name))
    return name


def _key_sql(apps: Any, name: str) -> str:
    """From "app.Model.field", or else "table.column"."""
    label, _, field = name.rpartition(".")
    with suppress(LookupError, ValueError):
        model = apps.get_model(label)
        return f"{table_of(model)}.{identifier(_column(model, field) or field)}"
    return name


def _arguments(policy: Policy, model: Any, apps: Any, connection: Any) -> dict[str, object]:
    given = {key: item for key, item in policy.arguments.items() if item is not None}
    for key, item in given.items():
        if key in CONDITIONS and isinstance(item, Q):
            given[key] = _condition_sql(model, item, connection)
        elif key == "deadline":
            given[key] = _column(model, item) or item
        elif key == "capture":
            given[key] = [_column(model, name) or name for name in item]
        elif key in FIELD_LISTS:
            terms = [item] if isinstance(item, str) else item
            given[key] = ", ".join(_term_sql(model, term) for term in terms)
        elif key == "archive_to":
            given[key] = _table_sql(apps, item)
        elif key == "children":
            given[key] = [_table_sql(apps, name) for name in item]
        elif key == "set_null":
            given[key] = [_key_sql(apps, name) for name in item]
    if given.pop("follow_on_delete", False):
        if given.keys() & {"children", "set_null"}:
            raise UsageError(f"policy {policy.name!r}: follow_on_delete takes the place of"
                             " children and set_null. Leave them out")  # fmt: skip
        children, set_null = follow_on_delete(model, apps)
        given |= {"children": children or None, "set_null": set_null or None}
    return {"name": policy.name} | given


def declare(policy: Policy, model: Any, apps: Any, connection: Any) -> Declaration:
    arguments = _arguments(policy, model, apps, connection)
    words = set(re.findall(r"\w+", f"{table_of(model)} {list(arguments.values())}".lower()))
    has_dependents = arguments.get("children") or arguments.get("set_null")

    def is_named(name: str) -> bool:
        return words.issuperset(re.findall(r"\w+", name.lower()))

    def is_key_in_use(field: Any) -> bool:
        if field.primary_key:
            return bool(has_dependents or "keep_last" in arguments)
        return bool(has_dependents and field.is_relation)

    columns = {
        (table_of(other), field.column): field.db_type(connection)
        for other in apps.get_models(include_auto_created=True)
        if is_named(other._meta.db_table)
        for field in other._meta.local_concrete_fields
        if is_named(field.column) or is_key_in_use(field)
    }
    return Declaration(table_of(model), arguments, columns)


def policies(state: Any) -> Iterator[tuple[tuple[str, str], Policy]]:
    """Each policy of a migration's state, with its model's key. No model is rendered for it."""
    for key, model_state in state.models.items():
        for constraint in model_state.options.get("constraints", ()):
            if isinstance(constraint, Policy):
                yield key, constraint


def is_migrated_here(model: Any, connection: Any) -> bool:
    allowed = router.allow_migrate_model(connection.alias, model)
    return connection.vendor == "postgresql" and model._meta.can_migrate(connection) and allowed


def declarations(state: Any, connection: Any) -> dict[str, Declaration]:
    found = {}
    for key, policy in policies(state):
        model = state.apps.get_model(*key)
        if is_migrated_here(model, connection):
            found[policy.name] = declare(policy, model, state.apps, connection)
    return found
