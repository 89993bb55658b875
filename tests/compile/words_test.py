"""The library names things in the field's own words, and not in those that it once made up."""

import re
import unittest
from pathlib import Path

LIBRARY = Path(__file__).parents[2] / "include/shardwright"

# Each pattern, with what to say in its place.
ANYWHERE = {
    "circle|party|parties": "communicator",
    "letter|notice|envelope": "header",
    "enclosure": "inline payload",
    "whereabouts": "buffer descriptors",
    "(?<!in )flight": "request",
    "patience": "timeout",
    "stamp": "version",
    "desk": "control block",
    "seat": "membership",
    "strand": "index class",
    "wanter|addressee": "receiver",
    "bundle": "bucket",
    "census": "expert counts",
    "carver": "bump allocator",
    "fold|folded|folding": "reduce",
}
# These are plain English in a comment or a message, and some have other senses in a name too.
IN_NAMES = {
    "wire(?! type)": "channel",
    "can reach|always reaches|reachable|reach(?:ed)? (?:row|block)": "peer access",
    r"crossing\b": "move",
    "narrow (?:float|task|first)|narrows|narrowed": "convert",
}
IN_NAMES_OF_MOE = {"spread": "dispatch", "collect": "combine"}


def words_of(text):
    """In lower case, with names taken apart."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", text)).lower()


def complaints(source, in_moe=False):
    code = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", source)
    names = IN_NAMES | (IN_NAMES_OF_MOE if in_moe else {})
    return [
        f'"{found[0]}": say "{better}"'
        for words, patterns in ((words_of(source), ANYWHERE), (words_of(code), names))
        for pattern, better in patterns.items()
        if (found := re.search(rf"\b(?:{pattern})s?\b", words))
    ]


class Words(unittest.TestCase):
    def test_the_library_has_none(self):
        headers = sorted(LIBRARY.rglob("*.*"))
        self.assertGreater(len(headers), 30)
        found = [
            f"{name}: {complaint}"
            for name in (path.relative_to(LIBRARY) for path in headers)
            for complaint in complaints(f"{name}\n{(LIBRARY / name).read_text()}", name.parts[0] == "moe")
        ]
        self.assertFalse(found, "\n" + "\n".join(found))

    def test_they_are_found_inside_names_and_comments(self):
        for source in ("class MpiWire;", "int own_letters_;", "// One Bundle each.", "Flight request;"):
            self.assertEqual(len(complaints(source)), 1, source)
        self.assertEqual(complaints("bool in_flight; Type wire_type;  // Peers can reach it."), [])


unittest.main()
