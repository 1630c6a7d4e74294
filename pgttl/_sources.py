"""The SQL sources as one script, which serves every install, extension and upgrade."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries sql/ inside the package; a checkout has it alongside.
_ROOT = _PACKAGE / "sql" if (_PACKAGE / "sql").is_dir() else _PACKAGE.parent / "sql"

_MIGRATION = """DO $ledger$ BEGIN
IF NOT EXISTS (SELECT FROM pgttl._migrations WHERE name = '{name}') THEN
    EXECUTE $migration${body}$migration$;
    INSERT INTO pgttl._migrations (name) VALUES ('{name}');
END IF;
END $ledger$;
"""
_RECORD = """INSERT INTO pgttl._installed (release, checksum) VALUES ('{release}', '{checksum}')
ON CONFLICT (single) DO UPDATE SET release = excluded.release, checksum = excluded.checksum;
SELECT pgttl._announce(0);
"""
_CONTROL = """comment = 'Row expiry and retention'
default_version = '{release}'
schema = pgttl
relocatable = false
superuser = false
encoding = UTF8
"""


class Sources:
    def __init__(self, root: Path = _ROOT) -> None:
        self._root = root
        self.releases = (root / "releases.txt").read_text(encoding="utf-8").split()
        self.release = self.releases[-1]

    @property
    def migrations(self) -> dict[str, Path]:
        return {path.stem: path for path in self._files("migrations")}

    def _files(self, folder: str) -> list[Path]:
        return sorted((self._root / folder).glob("*.sql"))

    def _body(self) -> str:
        def read(path: Path) -> str:
            return path.read_text(encoding="utf-8")

        routines = [*self._files("internal"), *self._files("api"), self._root / "finish.sql"]
        return "\n".join(
            [
                "SET LOCAL search_path = pg_catalog, pg_temp;",
                read(self._root / "ledger.sql"),
                *(_MIGRATION.format(name=n, body=read(p)) for n, p in self.migrations.items()),
                *map(read, routines),
            ]
        )

    def checksum(self) -> str:
        return hashlib.sha256((self.release + self._body()).encode()).hexdigest()

    def script(self) -> str:
        """Applies the migrations that the ledger lacks, and defines every routine anew."""
        return self._body() + _RECORD.format(release=self.release, checksum=self.checksum())

    def extension_files(self) -> dict[str, str]:
        """The files for PostgreSQL's extension folder, with an update from each earlier release."""
        script = '\\echo Use "CREATE EXTENSION pgttl" to load this file. \\quit\n' + self.script()
        files = {"pgttl.control": _CONTROL.format(release=self.release)}
        files[f"pgttl--{self.release}.sql"] = script
        for earlier in self.releases[:-1]:
            files[f"pgttl--{earlier}--{self.release}.sql"] = script
        return files
