"""The logs and results of a check, in a folder. A later command with the same folder goes on where this one ended."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

SHOWN_CHARACTERS = 3000


class Results:
    def __init__(self, folder: Path, subject: dict[str, Any]) -> None:
        """`subject` says what is checked, and on what. Results of another subject do not count."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file = folder, folder / "results.json"
        self.content: dict[str, Any] = {"subject": subject, "runs": {}, "figures": {}}
        if self.file.exists():
            earlier = json.loads(self.file.read_text())
            if earlier.get("subject") == subject:
                self.content = earlier
        self.part = ""
        self.tally: Counter[str] = Counter()

    def begin_part(self, part: str) -> None:
        print(f"== {part}", flush=True)
        self.part = part

    def log(self, text: str) -> None:
        with (self.folder / f"{self.part}.log").open("a") as file:
            file.write(text)

    def has_passed(self, label: str) -> bool:
        """Counts it, if so."""
        passed: bool = self.content["runs"].get(f"{self.part}: {label}") == "passed"
        if passed:
            self.tally["passed"] += 1
            print(f"passed earlier: {label}", flush=True)
        return passed

    def record(self, outcome: str, label: str, detail: str = "") -> None:
        self.tally[outcome] += 1
        self.content["runs"][f"{self.part}: {label}"] = outcome
        self.save()
        print(f"{outcome}: {label}" + (f"\n{detail.strip()[-SHOWN_CHARACTERS:]}" if detail else ""), flush=True)

    def add_figures(self, output: str) -> None:
        for line in output.splitlines():
            if line.startswith("{"):
                row = json.loads(line)
                name = " ".join(filter(None, [row["contender"], row["variant"]]))
                self.content["figures"].setdefault(row["workload"], {})[name] = row["median_us"]
        self.save()

    def figures(self) -> dict[str, dict[str, float]]:
        """Microseconds, by workload and contender."""
        return dict(self.content["figures"])

    def save(self) -> None:
        partial = self.file.with_suffix(".partial")
        partial.write_text(json.dumps(self.content, indent=1) + "\n")
        partial.replace(self.file)
