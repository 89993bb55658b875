"""Each block of code in the manual stands, line for line, in the source file that its page last linked to."""

import re
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
LINK = r"\]\(([^)#:& ]+)(?:#[^)]*)?\)"

COMPILER = sys.argv[1:] or ["g++"]
del sys.argv[1:]


class Manual(unittest.TestCase):
    def test_blocks_are_excerpts(self):
        checked = 0
        for page in PAGES:
            text = page.read_text()
            for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
                if block[1] in ("sh", "console", "text", "json"):
                    continue
                source = [link for link in re.findall(LINK, text[: block.start()]) if not link.endswith(".md")][-1]
                lines = (page.parent / source).read_text().splitlines(keepends=True)
                length = block[2].count("\n")
                windows = (textwrap.dedent("".join(lines[i : i + length])) for i in range(len(lines)))
                self.assertTrue(block[2] in windows, f"{page.name} has code that {source} has not:\n{block[2]}")
                checked += 1
        self.assertGreater(checked, 20)

    def test_the_first_program_runs_as_it_is_shown(self):
        program = re.findall(r"^```cpp\n(.*?)^```", PAGES[0].read_text(), re.DOTALL | re.MULTILINE)[0]
        with tempfile.TemporaryDirectory() as folder:
            command = [*COMPILER, "-std=c++20", "-pthread", f"-I{ROOT / 'include'}", "-xc++", "-", "-o", f"{folder}/a"]
            subprocess.run(command, input=program, text=True, check=True)
            self.assertEqual(subprocess.check_output([f"{folder}/a"], text=True), "8 x 2\n")

    def test_links_lead_somewhere(self):
        for page in PAGES:
            prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
            for link in re.findall(LINK, prose):
                self.assertTrue((page.parent / link).exists(), f"{page.name} links to {link}")


unittest.main()
