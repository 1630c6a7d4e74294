"""A supervisor with --listen, and a client for it."""

import http.client

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import free_port

TOKEN = {"Authorization": "Bearer open-sesame"}


class Listener:
    def __init__(self, db, *options, **keywords):
        self.port = free_port()
        self.supervisor = db.supervise("--listen", f"127.0.0.1:{self.port}", *options, **keywords)

    def ask(self, path, body=None, headers=TOKEN):
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        client.request("GET" if body is None else "POST", path, body, headers)
        with client.getresponse() as response:
            return response.status, response.read().decode()

    def metrics(self, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {s.name: s.value for s in samples if s.labels.items() >= labels.items()}
