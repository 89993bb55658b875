"""After one pip install in a new environment, the README's example runs: install_test.py WHEEL [pip's option...]."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEEL, OPTIONS = Path(sys.argv[1]).resolve(), sys.argv[2:]


class Install(unittest.TestCase):
    def check(self, source):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def python(*arguments):
            return subprocess.check_output([folder / "bin/python", *arguments], cwd=folder, env=environment, text=True)

        venv.create(folder, with_pip=True)
        python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *OPTIONS, source)
        example = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0]
        (folder / "example.py").write_text(example)
        self.assertEqual(python("example.py"), "[0.0, 0.0, 1.0, 1.0, 2.0, 2.0, 3.0, 3.0]\n")

        self.assertIn(
            b"--pipeline", subprocess.check_output([folder / "bin/shardwright-checkpoint", "--help"], env=environment)
        )
        include = Path(python("-c", "import shardwright; print(shardwright.get_include())").strip())
        self.assertTrue(include.is_relative_to(folder) and (include.parent / "py.typed").exists())
        subprocess.run(
            ["g++", "-std=c++20", "-M", f"-I{include}", "-o", os.devnull, ROOT / "examples/recovery.cpp"], check=True
        )

    def test_from_a_wheel(self):
        self.check(WHEEL)

    def test_from_a_git_url(self):
        self.check(f"git+{ROOT.as_uri()}")


unittest.main(argv=sys.argv[:1])
