"""Headless Chromium, on a file."""

import os
import shutil
import subprocess
import tempfile

from tests.support.machine import need

_QUIET = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage",
    "--enable-logging=stderr",
)  # fmt: skip


def chromium(page, *options):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need(program, "Chromium")
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # it does not start as root otherwise
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *_QUIET, *as_root, f"--user-data-dir={profile}", *options]
        return subprocess.run(
            [*command, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
        )
