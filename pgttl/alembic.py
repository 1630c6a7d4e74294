"""Import this for op.install_pgttl, op.create_policy, op.alter_policy and op.drop_policy."""

import logging
import re
from typing import Any

from alembic.operations import MigrateOperation, Operations

from pgttl import _statements
from pgttl._callers import Caller
from pgttl._errors import printable
from pgttl.schema._installer import install
from pgttl.schema._sources import Sources

__all__ = ["include_object"]

_logger = logging.getLogger("pgttl")
_OWN_SCHEMA = re.compile(r"pgttl|pgttl_owner_\d+")
_OWN_INDEX = re.compile(r"pgttl_[0-9a-f]{8}_.*", re.DOTALL)


def include_object(
    object: Any, name: str | None, type_: str, reflected: bool, compare_to: Any
) -> bool:
    """For `context.configure`: keeps autogenerate from dropping what pgttl has made."""
    if not reflected or compare_to is not None:
        return True
    if type_ == "table":
        return not _OWN_SCHEMA.fullmatch(object.schema or "")
    if type_ == "index":
        return not _OWN_INDEX.fullmatch(name or "")
    return (type_, name) != ("column", "_expires_at")


def _print(operations: Operations, statement: str) -> None:
    # op.execute would read a colon as a parameter, double each %, and turn tabs into spaces.
    operations.get_context().impl.static_output(statement.rstrip(";\n") + ";")


def _declare(operations: Operations, statement: str) -> None:
    if operations.get_context().as_sql:
        _print(operations, statement)
        return
    caller = Caller(operations.get_bind())
    with caller.passing_on_warnings():
        policy = caller.ask(statement)
    if caller.commits_each_statement:
        caller.build_indexes(policy)
    elif statements := caller.indexes_to_build(policy):
        _logger.warning(
            "policy %r needs an index, and its table is too large to build one in a transaction."
            " Declare it inside op.get_context().autocommit_block(), or run afterwards: %s",
            policy,
            printable("; ".join(statements)),
        )


@Operations.register_operation("install_pgttl")
@Operations.register_operation("create_policy")
@Operations.register_operation("alter_policy")
@Operations.register_operation("drop_policy")
class _Calls(MigrateOperation):
    @classmethod
    def install_pgttl(cls, operations: Operations) -> None:
        """Installs pgttl, or upgrades it to this package's release."""
        if operations.get_context().as_sql:
            _print(operations, Sources().statement())
        else:
            install(operations.get_bind())

    @classmethod
    def create_policy(
        cls, operations: Operations, relation: str, deadline: Any = None, **arguments: Any
    ) -> None:
        """Takes the arguments of pgttl.create_policy, any settings, and the table's `schema`."""
        if schema := arguments.pop("schema", None):
            relation = _statements.identifier(schema, relation)
        elif not {".", '"'} & set(relation):
            relation = _statements.identifier(relation)
        given = {"deadline": deadline} | arguments
        _declare(operations, _statements.create_policy(relation, given))

    @classmethod
    def alter_policy(cls, operations: Operations, policy: str, **arguments: Any) -> None:
        """Takes the arguments of pgttl.alter_policy, and any settings."""
        _declare(operations, _statements.alter_policy(policy, arguments))

    @classmethod
    def drop_policy(cls, operations: Operations, policy: str, missing_ok: bool = False) -> None:
        """Drops a policy with its triggers and index. Its audit stays."""
        statement = _statements.drop_policy(policy, missing_ok=missing_ok)
        if operations.get_context().as_sql:
            _print(operations, statement)
        else:
            Caller(operations.get_bind()).ask(statement)
