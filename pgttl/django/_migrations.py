"""Bringing the policies from the state before a migration to the state after it.

Django's own operations will not do. It changes a constraint by removing it, which would lose a
policy's index, settings and pause; and when a field is retyped it tells no constraint.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

from django.db.migrations import Migration
from django.db.migrations.state import ProjectState

from pgttl._callers import Caller
from pgttl._statements import drop_policy, literal
from pgttl.django._declarations import Declaration, declarations, policies
from pgttl.django._renaming import with_field_renamed

Declared = dict[str, Declaration]

# A pause of this length is known for a migration's own, and so no other is ended.
_PAUSE = """SELECT pgttl.pause(policy, '1000 years') FROM pgttl.policies
WHERE policy = {} AND NOT paused"""
_RESUME = """SELECT pgttl.resume(policy) FROM pgttl.policies
WHERE policy = {} AND paused_until > now() + interval '900 years'"""


def execute(editor: Any, statements: Iterable[str]) -> None:
    is_real = not editor.collect_sql
    with Caller(editor.connection.connection).passing_on_warnings() if is_real else nullcontext():
        for statement in statements:
            editor.execute(statement, None)


def _is_disturbed(was: Declaration, now: Declaration) -> bool:
    """Whether a column of its table is retyped, renamed or dropped."""
    return any(
        now.columns.get((now.table, column)) != kind
        for (table, column), kind in was.columns.items()
        if table == was.table
    )


def _make_way(migration: Migration, editor: Any, before: Declared, after: Declared) -> set[str]:
    """Returns the policies that it has paused, since no transaction keeps them from running."""
    removed = {getattr(operation, "name", None) for operation in migration.operations}
    removed |= {op.constraint.name for op in migration.operations if hasattr(op, "constraint")}
    statements, paused = [], set()
    for name, was in before.items():
        if name not in after:
            statements.append(drop_policy(name, missing_ok=True))
            continue
        if not editor.atomic_migration and (name in removed or was != after[name]):
            statements.append(_PAUSE.format(literal(name)))
            paused.add(name)
        if _is_disturbed(was, after[name]):
            statements.append(f"SELECT pgttl._make_way({literal(name)})")
    execute(editor, statements)
    return paused


def _declare(editor: Any, before: Declared, after: Declared, paused: set[str]) -> None:
    statements = []
    for name, now in after.items():
        was = before.get(name)
        if was and was.table != now.table:  # a renamed table keeps its policy, and another does not
            statements.append(
                f"SELECT pgttl.drop_policy(policy) FROM pgttl.policies WHERE policy ="
                f" {literal(name)} AND relation <> {literal(now.table)}::regclass"
            )
        if now != was:
            statements.append(now.sql(was if was and was.table == now.table else None))
        if name in paused:
            statements.append(_RESUME.format(literal(name)))
    if statements:
        # A policy follows the foreign keys, and reuses the indexes, that Django leaves until last.
        while editor.deferred_sql:
            editor.execute(editor.deferred_sql.pop(0), None)
        if editor.atomic_migration:  # a table with a check pending takes no index and no trigger
            statements.insert(0, "SET CONSTRAINTS ALL IMMEDIATE")
        execute(editor, statements)


def _following(run: Callable[..., ProjectState], *, backwards: bool) -> Callable[..., ProjectState]:
    @wraps(run)
    def following(
        migration: Migration, state: ProjectState, editor: Any, *more: Any, **options: Any
    ) -> ProjectState:
        connection = editor.connection
        if connection.vendor != "postgresql":
            return run(migration, state, editor, *more, **options)
        # In both directions, the state is the one without this migration.
        before = after = declarations(state, connection)
        if backwards:
            before = declarations(migration.mutate_state(state), connection)
        elif any(app_label == migration.app_label for (app_label, _), _ in policies(state)):
            after = declarations(migration.mutate_state(state), connection)
        paused = _make_way(migration, editor, before, after)
        result = run(migration, state, editor, *more, **options)
        _declare(editor, before, after if backwards else declarations(result, connection), paused)
        return result

    return following


@cache
def follow_migrations() -> None:
    """`migrate`, `sqlmigrate` and the test runner all come through these methods."""
    rename_field = ProjectState.rename_field

    @wraps(rename_field)
    def rename(state: ProjectState, app_label: str, model_name: str, old: str, new: str) -> None:
        options = state.models[app_label, model_name].options
        options["constraints"] = [
            with_field_renamed(constraint, old, new) for constraint in options["constraints"]
        ]
        rename_field(state, app_label, model_name, old, new)

    for owner, name, method in (
        (Migration, "apply", _following(Migration.apply, backwards=False)),
        (Migration, "unapply", _following(Migration.unapply, backwards=True)),
        (ProjectState, "rename_field", rename),
    ):
        setattr(owner, name, method)
