"""Migration operations, for a model whose Meta is not yours to edit."""

from typing import Any

from django.db.migrations.operations.base import Operation

from pgttl._statements import drop_policy
from pgttl.django._declarations import declare, is_migrated_here
from pgttl.django._migrations import execute
from pgttl.django._policy import Policy


class _PolicyOperation(Operation):
    def __init__(self, model: str, before: Policy | None, after: Policy | None) -> None:
        self.model, self._before, self._after = model, before, after

    def state_forwards(self, app_label: str, state: Any) -> None:
        """In the other app's state, the policy would be one that its model has lost."""

    def database_forwards(
        self, app_label: str, editor: Any, from_state: Any, to_state: Any
    ) -> None:
        self._change(editor, to_state.apps, self._before, self._after)

    def database_backwards(
        self, app_label: str, editor: Any, from_state: Any, to_state: Any
    ) -> None:
        self._change(editor, to_state.apps, self._after, self._before)

    def _change(self, editor: Any, apps: Any, before: Policy | None, after: Policy | None) -> None:
        model, connection = apps.get_model(self.model), editor.connection
        if not is_migrated_here(model, connection):
            return
        earlier = None
        if before and after and before.name == after.name:
            earlier = declare(before, model, apps, connection)
        elif before:
            execute(editor, [drop_policy(before.name, missing_ok=True)])
        if after:
            execute(editor, [declare(after, model, apps, connection).sql(earlier)])


class CreatePolicy(_PolicyOperation):
    """Declares a policy on "app.Model". Going back drops it, or declares what it replaces."""

    def __init__(self, model: str, policy: Policy, replaces: Policy | None = None) -> None:
        super().__init__(model, replaces, policy)
        self.policy = policy

    def describe(self) -> str:
        return f"Create policy {self.policy.name} on {self.model}"


class DropPolicy(_PolicyOperation):
    """Drops a policy of "app.Model". Going back declares it again."""

    def __init__(self, model: str, policy: Policy) -> None:
        super().__init__(model, policy, None)
        self.policy = policy

    def describe(self) -> str:
        return f"Drop policy {self.policy.name} on {self.model}"
