"""Splits what people type into names, numbers and bracketed arguments, whichever language they have in mind."""

import re
from dataclasses import dataclass, field

CLOSERS = {"(": ")", "[": "]", "<": ">", "{": "}"}
INVISIBLE = r"[\u200b\ufeff]"  # what comes along when text is pasted
DEEPEST = 12
LARGEST = 2**62

# PyTorch's names for the arguments of each placement, in their order. It prints `split_factor` as `sf`.
KEYWORDS = {
    **dict.fromkeys(("s", "shard"), ("dim",)),
    **dict.fromkeys(("_s", "_stridedshard", "stridedshard"), ("dim", "split_factor")),
    **dict.fromkeys(("p", "partial"), ("reduce_op",)),
}

# Namespaces and quotes say nothing here.
TOKEN = re.compile(
    r"""(?:[a-z_]+(?:::|\.)(?=[a-z_])|[\s'"\u2018\u2019\u201c\u201d])
      | (?P<token>[a-z_]+|-?[0-9]+|.)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Refusal(Exception):
    """Input that cannot be explained. Its message is for the person who typed it."""


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_number(digits: str) -> int:
    if re.match(r"-?0[0-9]", digits):
        raise Refusal(f"{quoted(digits)} has a leading zero. Write each number by itself, with no thousands separator")
    if len(digits) > 20 or abs(int(digits)) > LARGEST:
        raise Refusal(f"{quoted(digits)} is past the limit of 2^62")
    return int(digits)


@dataclass
class Term:
    """`Shard<0>`, `Shard(0)` and `Shard 0` are the same term. A bare list has no name."""

    typed: str
    arguments: list["Term | int"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.typed.lower().replace("_", "")


class Reader:
    def __init__(self, text: str) -> None:
        plain = re.sub(INVISIBLE, "", text).replace("\u2212", "-")
        self.tokens = [match["token"] for match in TOKEN.finditer(plain) if match["token"]]
        self.tokens.reverse()

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def at_number(self) -> bool:
        return re.fullmatch(r"-?[0-9]+", self.peek()) is not None

    def place_of_keyword(self, owner: str) -> int:
        """Takes `keyword=`, and says which of `owner`'s arguments it names."""
        keyword, _ = self.tokens.pop(), self.tokens.pop()
        known = KEYWORDS.get(owner.lower(), ())
        name = "split_factor" if keyword.lower() == "sf" else keyword.lower()
        if name not in known:
            choices = f"It has {' and '.join(known)}" if known else "Leave the name out"
            raise Refusal(f"{quoted(owner) if owner else 'a list'} has no argument named {quoted(keyword)}. {choices}")
        return known.index(name)

    def items(self, owner: str, closer: str, depth: int) -> list[Term | int]:
        """The arguments of `owner` up to `closer`, which is empty for the end of the text. Commas are optional."""
        if depth > DEEPEST:
            raise Refusal(f"brackets nest more than {DEEPEST} deep")
        found: dict[int, Term | int] = {}
        while self.peek() != closer:
            if not self.tokens:
                raise Refusal(f"a closing {closer!r} is missing")
            place = self.place_of_keyword(owner) if self.tokens[-2:-1] == ["="] else len(found)
            if place in found:
                raise Refusal(f"{quoted(owner)} is given {KEYWORDS[owner.lower()][place]} twice")
            found[place] = self.item(depth)
            if self.peek() in (",", ";"):
                self.tokens.pop()
        del self.tokens[-1:]
        if missing := set(range(len(found))) - set(found):
            raise Refusal(f"{quoted(owner)} is not given {KEYWORDS[owner.lower()][min(missing)]}")
        return [found[place] for place in range(len(found))]

    def item(self, depth: int) -> Term | int:
        if self.at_number():
            return read_number(self.tokens.pop())
        if self.peek() in (",", ";"):
            raise Refusal(f"nothing stands before a {self.peek()!r}")
        if not re.fullmatch(r"[A-Za-z_]+|[(\[<{]", self.peek()):
            raise Refusal(f"{quoted(self.peek())} is not expected here")
        term = Term("" if self.peek() in CLOSERS else self.tokens.pop())
        if self.at_number():
            term.arguments.append(read_number(self.tokens.pop()))
        elif self.peek() in CLOSERS:
            term.arguments = self.items(term.typed, CLOSERS[self.tokens.pop()], depth + 1)
            if self.tokens[-2:] == ["}", "{"]:  # a C++ value: Shard<0>{}
                del self.tokens[-2:]
        return term


def read_terms(text: str) -> list[Term | int]:
    return Reader(text).items("", "", 0)
