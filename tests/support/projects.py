"""Applications that use pgttl as their users would: from its wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys

from tests.support.machine import ROOT


def unpack_wheel(folder):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return folder / "site"


class Project:
    def __init__(self, folder, site):
        self.folder = folder
        self.env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def python(self, *words, fails=False, answers=""):
        done = subprocess.run(
            [sys.executable, *words],
            cwd=self.folder, env=self.env, input=answers, capture_output=True, text=True,
        )  # fmt: skip
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done
