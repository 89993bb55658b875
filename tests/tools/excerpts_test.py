"""Each code block of these pages stands, line for line, in the file that the page last linked to."""

import re
import textwrap
import unittest
from pathlib import Path

DOCS = Path(__file__).parent.parent.parent / "docs"
PAGES = ["install.md", "interop.md"]


class Excerpts(unittest.TestCase):
    def test_blocks_are_excerpts(self):
        for page in PAGES:
            text = (DOCS / page).read_text()
            blocks = list(re.finditer(r"^```\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
            self.assertTrue(blocks, page)
            for block in blocks:
                source = re.findall(r"\]\((\.\./[^)]+)\)", text[: block.start()])[-1]
                lines = (DOCS / source).read_text().splitlines(keepends=True)
                length = block[1].count("\n")
                windows = (textwrap.dedent("".join(lines[i : i + length])) for i in range(len(lines)))
                self.assertTrue(block[1] in windows, f"{page} has code that {source} has not:\n{block[1]}")


unittest.main()
