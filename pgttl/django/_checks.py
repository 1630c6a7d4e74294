"""System checks: a slip is named before `makemigrations` writes it down."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core import checks
from django.core.exceptions import FieldError
from django.db import connections, router

from pgttl._errors import UsageError
from pgttl.django._declarations import declare
from pgttl.django._policy import Policy


def _check(policy: Policy, model: Any) -> Iterator[checks.CheckMessage]:
    connection = connections[router.db_for_write(model)]
    if connection.vendor != "postgresql" or not model._meta.managed or model._meta.proxy:
        yield checks.Warning(
            f"No row will expire under the policy {policy.name!r}.",
            hint="A Policy needs PostgreSQL, and a managed model that is no proxy.",
            obj=model,
            id="pgttl.W001",
        )
        return
    try:
        deadline = str(declare(policy, model, apps, connection).arguments.get("deadline", ""))
    except (FieldError, UsageError) as error:
        yield checks.Error(f"Policy {policy.name!r}: {error}", obj=model, id="pgttl.E001")
        return
    columns = [field.column for field in model._meta.local_concrete_fields]
    if deadline.isidentifier() and deadline not in columns:
        yield checks.Error(
            f"The deadline of the policy {policy.name!r}, {deadline!r}, is not in this table.",
            hint="Give the name of one of the model's own fields.",
            obj=model,
            id="pgttl.E002",
        )


def check_policies(app_configs: Any = None, **_: Any) -> list[checks.CheckMessage]:
    return [
        message
        for config in app_configs or apps.get_app_configs()
        for model in config.get_models()
        for policy in model._meta.constraints
        if isinstance(policy, Policy)
        for message in _check(policy, model)
    ]
