"""The command shardwright-checkpoint. It runs the C++ tool, and turns pickled checkpoints into shards for it."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TOOL = Path(__file__).with_name("shardwright-checkpoint")
WITHOUT_TOOL = (
    "checkpoint: this package was built without the tool, which needs the headers of nlohmann/json and xxHash. Install "
    "those (on Debian, nlohmann-json3-dev and libxxhash-dev), and then the package again with --no-cache-dir."
)


def is_pickled(word: str) -> bool:
    return os.path.isfile(os.path.join(word, ".metadata")) and not any(Path(word).glob("*.safetensors"))


def run_on_shards(words: list[str], pickled: int) -> int:
    from ._pickled import write_shards

    only_shows = "inspect" in words or "--dry-run" in words
    # A checkpoint seldom fits in the folder for temporary files, so its shards go where the output will.
    outputs = [Path(word).absolute().parent for word in words[pickled + 1 :] if not word.startswith("-")]
    place = outputs[0] if outputs and not only_shows else None
    with tempfile.TemporaryDirectory(prefix=".shards-", dir=place) as folder:
        write_shards(Path(words[pickled]), Path(folder), with_values=not only_shows)
        with subprocess.Popen([TOOL, *words[:pickled], folder, *words[pickled + 1 :]]) as tool:
            try:
                return tool.wait()
            finally:
                tool.terminate()
                tool.wait()


def main() -> None:
    if not TOOL.exists():
        sys.exit(WITHOUT_TOOL)
    words = sys.argv[1:]
    pickled = next((number for number in range(1, len(words)) if is_pickled(words[number])), None)
    if pickled is None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(TOOL, [str(TOOL), *words])
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(run_on_shards(words, pickled))
    except KeyboardInterrupt:
        sys.exit("checkpoint: interrupted")
    except ModuleNotFoundError as error:
        sys.exit(f"checkpoint: {words[pickled]}: it is pickled, and reading it needs {error.name}")
    except Exception as error:
        sys.exit(f"checkpoint: {words[pickled]}: {error}")
