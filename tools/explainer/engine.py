"""Asks the library's half of the tool, engine.cpp."""

import json
import subprocess
from typing import Any


class Refusal(Exception):
    """Input that cannot be explained. Its message is for the person who typed it."""


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def ask(engine: str, *arguments: str, given: str = "") -> Any:
    done = subprocess.run(
        [engine, *arguments], input=given, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if done.returncode != 0:
        raise Refusal(done.stderr.strip().removesuffix(".") or f"{engine} ended with status {done.returncode}")
    return json.loads(done.stdout)
