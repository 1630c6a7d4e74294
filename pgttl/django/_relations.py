"""`follow_on_delete`: the children and the cleared keys that the models' foreign keys ask for."""

from collections import defaultdict
from typing import Any

from django.db import models

from pgttl._errors import UsageError
from pgttl._statements import identifier


def table_of(model: Any) -> str:
    """A db_table that is in quotes already may have a schema."""
    table: str = model._meta.db_table
    return table if table.startswith('"') and table.endswith('"') else identifier(table)


def _keys_by_target(apps: Any) -> dict[str, list[Any]]:
    # A migration renders only some models anew, so a key's target may be an older class.
    keys = defaultdict(list)
    for model in apps.get_models(include_auto_created=True):
        for field in model._meta.local_fields:
            if isinstance(field, models.ForeignKey) and model._meta.managed:
                target: Any = field.related_model
                if not isinstance(target, str):
                    keys[table_of(target)].append(field)
    return keys


def follow_on_delete(model: Any, apps: Any) -> tuple[list[str], list[str]]:
    """Refuses where pgttl would delete a row that Django protects, or keep one that it deletes."""
    keys = _keys_by_target(apps)
    tables, met = [table_of(model)], []
    for table in tables:
        for key in keys[table]:
            met.append(key)
            if key.remote_field.on_delete is models.CASCADE and table_of(key.model) not in tables:
                tables.append(table_of(key.model))
    children, set_null = tables[1:], []
    for key in met:
        on_delete, problem = key.remote_field.on_delete, None
        if on_delete is not models.DO_NOTHING and not key.db_constraint:
            problem = "has db_constraint=False, so the database does not know of it"
        elif on_delete is models.SET_NULL:
            set_null.append(f"{table_of(key.model)}.{identifier(key.column)}")
        elif (
            on_delete is not models.CASCADE
            and key.db_constraint
            and table_of(key.model) in children
        ):
            problem = "does not cascade, but pgttl would follow it with that model's other keys"
        if problem:
            raise UsageError(
                f"follow_on_delete cannot serve {model._meta.label}: {key} {problem}. Change that"
                " field, or list children and set_null yourself"
            )
    if model._meta.parents:
        raise UsageError(
            f"follow_on_delete cannot serve {model._meta.label}: it would leave the parent model's"
            " rows. Declare the policy on the parent"
        )
    return sorted(children), sorted(set_null)
