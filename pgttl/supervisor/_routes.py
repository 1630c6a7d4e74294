"""What `pgttl run --listen` serves: health, metrics, and with a token each policy's pace."""

import hmac
import json
from collections.abc import Callable

import psycopg
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug import Request, Response, exceptions
from werkzeug.routing import BaseConverter, Map, Rule

from pgttl._connection import Row
from pgttl._errors import Error, describe
from pgttl._logs import log
from pgttl._names import SETTINGS
from pgttl.supervisor._metrics import Metrics
from pgttl.supervisor._protocol import change_pace
from pgttl.supervisor._supervisor import DatabaseSupervisor

_MAX_BODY = 4096
_STATUS_OF = {"42704": 404, "42501": 403, "22023": 400}


class _AnyText(BaseConverter):
    """A policy's name may hold slashes and line breaks."""

    regex = r"[\s\S]*"
    part_isolating = False


class Routes:
    def __init__(self, supervisors: list[DatabaseSupervisor], metrics: Metrics, token: str) -> None:
        self._supervisors = supervisors
        self._metrics = metrics
        self._token = token
        rules = [
            Rule("/metrics", methods=["GET"], endpoint=self._scrape),
            Rule("/healthz", methods=["GET"], endpoint=self._health),
        ]
        if token:
            rules.append(Rule("/policies/<text:policy>", endpoint=self._policy))
        self._urls = Map(rules, converters={"text": _AnyText}, merge_slashes=False).bind("")

    def respond(self, request: Request) -> Response:
        try:
            view, arguments = self._match(request)
            response = view(request, **arguments)
        except exceptions.HTTPException as error:
            response = _json({"error": error.description}, error.code)
        except (Error, psycopg.Error) as error:
            code = getattr(error, "sqlstate", None) or ""
            fallback = 400 if isinstance(error, psycopg.DataError) else 503
            response = _json({"error": describe(error)}, _STATUS_OF.get(code, fallback))
        response.headers["X-Content-Type-Options"] = "nosniff"
        if response.status_code == exceptions.Unauthorized.code:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _match(self, request: Request) -> tuple[Callable[..., Response], Row]:
        if request.method not in ("GET", "POST"):
            raise exceptions.NotImplemented("use GET or POST")
        try:
            view, arguments = self._urls.match(request.path, request.method)
        except exceptions.HTTPException:
            raise exceptions.NotFound("no such route") from None
        return view, dict(arguments)

    def _scrape(self, _request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), content_type=CONTENT_TYPE_LATEST)

    def _health(self, _request: Request) -> Response:
        roles = {s.database: s.role for s in self._supervisors}
        problems = {s.database: s.problem for s in self._supervisors if s.problem}
        health = {"healthy": not problems, "databases": roles, "problems": problems}
        return _json(health, 503 if problems else 200)

    def _policy(self, request: Request, policy: str) -> Response:
        offered = request.headers.get("Authorization", "").encode("latin-1")
        if not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            raise exceptions.Unauthorized("send the token as a bearer token")
        wanted = [name for name in request.args.getlist("database") if name]
        chosen = [s for s in self._supervisors if not wanted or s.database in wanted]
        if len(chosen) != 1:
            raise exceptions.BadRequest("add ?database= with a name from /healthz")
        changes = _changes(request) if request.method == "POST" else {}
        row = change_pace(chosen[0].dsn, policy, changes)
        if row is None:
            raise exceptions.NotFound(f"there is no policy {policy[:200]!r}")
        if changes:
            log("configured", database=chosen[0].database, policy=policy, changes=changes)
        return _json({key: row[key] for key in ("policy", "paused", "paused_until", *SETTINGS)})


def _changes(request: Request) -> Row:
    if not request.headers.get("Content-Length", "").isdecimal():
        raise exceptions.LengthRequired("send a Content-Length")
    if (request.content_length or 0) > _MAX_BODY:
        raise exceptions.RequestEntityTooLarge(f"the body may have {_MAX_BODY} bytes at most")
    try:
        changes = request.get_json(force=True, silent=True)
        json.dumps(changes, ensure_ascii=False).encode()  # a lone surrogate cannot be sent on
    except (ValueError, RecursionError):
        changes = None
    if not isinstance(changes, dict):
        raise exceptions.BadRequest("the body must be a JSON object")
    for key, item in changes.items():
        if key == "paused" and not isinstance(item, bool):
            raise exceptions.BadRequest("paused must be true or false")
        if key != "paused" and key not in SETTINGS:
            raise exceptions.BadRequest(f"{key!r} is not one of: paused, {', '.join(SETTINGS)}")
    return changes


def _json(body: Row, status: int | None = 200) -> Response:
    return Response(json.dumps(body), status, content_type="application/json")
