"""Runs the commands in the manual, and refreshes the output that it shows.

    python scripts/manual.py [--check] [--downloads FOLDER] [PAGE.md ...]

Each page runs from top to bottom in a folder of its own. That starts with the example model as `model.onnx`, generated
pictures in `photos`, and generated arrays in `samples`. Every `sh`, `python` and `console` block is run. In a `console`
block, commands start with `$ `, and the other lines are replaced with what they print. A command must exit 0, unless it
ends with a comment such as `# exits 1`. A `text` block is left alone, and a block of any other kind needs a marker.
A marker is a comment on the line before a block:

    <!-- first: COMMAND -->      That command runs first, and is not shown.
    <!-- not run: REASON -->     It is skipped, for example because it needs a board.
    <!-- file: NAME -->          It is written to that file, for later commands to read.
    <!-- needs: NAME ... -->     It runs only with --downloads, on those files of that folder.
    <!-- downloads: NAME ... --> It runs in the folder of --downloads, if one of those files is missing there.

`<!-- screenshot: report.html -->` before a picture renews that picture with Chromium, if the page wrote the report.
"""

import argparse
import contextlib
import difflib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import onnx
from example import example
from PIL import Image

from rewriter import cli

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^(?:<!-- (?P<marker>first|not run|file|needs|downloads): (?P<value>[^\n]*) -->\n)?"
    r"```(?P<language>\w*)\n(?P<body>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
SCREENSHOT = re.compile(r"<!-- screenshot: (\S+) -->\n!\[.*\]\((\S+)\)")
COMMAND = r"((?:.*\\\n)*.+)"  # with its continuation lines
# An error below 1e-4 differs between CPUs, and between releases of ONNX Runtime.
ROUNDING_ERROR = re.compile(r"0\.0e\+00|\d\.\de-(?!0[0-4])\d+")
COLUMNS, SAMPLES, WINDOW = 100, 4, "1200,868"


class CommandError(Exception):
    """A command in the manual could not be run, or did not exit as the manual says."""


def write_examples() -> None:
    onnx.save(example(), "model.onnx")
    random = np.random.default_rng(0)
    for folder in ("photos", "samples"):
        Path(folder).mkdir()
    for number in range(SAMPLES):
        blobs = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
        blobs.resize((64, 64), Image.Resampling.BICUBIC).save(f"photos/{number}.png")
        np.save(f"samples/{number}.npy", random.standard_normal((1, 3, 64, 64), np.float32))
    Path("scripts").symlink_to(ROOT / "scripts")


@contextlib.contextmanager
def inside(folder: Path):
    previous = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


def run(command: str) -> str:
    """Returns what the command prints."""
    words = shlex.split(command.replace("\\\n", " "), comments=True)
    if words[:1] == ["onnx-rewrite"]:  # in this process, since starting Python would take most of the time
        printed, code = io.StringIO(), 0
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            try:
                cli.main(words[1:])
            except SystemExit as stop:
                code = stop.code or 0
        output = printed.getvalue()
    else:
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["sh", "-ec", command], env=os.environ | {"PATH": path}, **streams)
        output, code = done.stdout, done.returncode
    expected = int(stated[1]) if (stated := re.search(r"# exits (\d+)$", command)) else 0
    if code != expected:
        raise CommandError(f"`{command}` exits {code}, not {expected}:\n{output}")
    return "".join(f"{line.rstrip()}\n" for line in output.splitlines())


def run_block(language: str, body: str) -> str:
    """Returns the block's new text."""
    if language == "console" and body.startswith("$ "):
        return "".join(f"$ {command}\n{run(command)}" for command in re.findall(rf"^\$ {COMMAND}", body, re.MULTILINE))
    if language == "sh":
        for command in re.findall(rf"^{COMMAND}", body, re.MULTILINE):
            run(command)
    elif language == "python":
        run(shlex.join([sys.executable, "-c", body]))
    elif language != "text":
        raise CommandError(f"this block is neither run nor marked as not run:\n```{language}\n{body}```")
    return body


def link(source: Path) -> None:
    """Puts a downloaded file or folder into the current folder, in place of a generated one."""
    if not source.exists():
        raise CommandError(f"{source} is missing; the page says where it comes from")
    name = Path(source.name)
    if name.is_symlink():
        return
    if name.is_dir():
        shutil.rmtree(name)
    name.symlink_to(source)


def refresh_block(block: re.Match[str], downloads: Path | None) -> str:
    marker, value, language, body = block.group("marker", "value", "language", "body")
    if marker == "file":
        Path(value).write_text(body, "utf-8")
    elif marker == "downloads" and downloads:
        if not all((downloads / name).exists() for name in value.split()):
            with inside(downloads):
                run_block(language, body)
    elif marker == "needs" and downloads:
        for name in value.split():
            link(downloads / name)
        body = run_block(language, body)
    elif marker in (None, "first"):
        if value:
            run(value)
        body = run_block(language, body)
    return f"{block.string[block.start() : block.start('body')]}{body}```"


def take_screenshot(report: Path, picture: Path) -> None:
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", f"--window-size={WINDOW}", f"--screenshot={picture}"]
    run(shlex.join(["chromium", *flags, report.resolve().as_uri()]))


def refreshed(page: Path, downloads: Path | None = None, screenshots: bool = False) -> str:
    """Runs the page's commands, and returns its text with their output."""
    text = page.read_text("utf-8")
    if missed := re.search(r".*(```|~~~).*", BLOCK.sub("", text)):
        raise CommandError(f"a block must start with ``` and a language, at the start of a line: {missed[0]!r}")
    with tempfile.TemporaryDirectory() as folder, inside(Path(folder)):
        write_examples()
        text = BLOCK.sub(lambda block: refresh_block(block, downloads), text)
        for report, picture in SCREENSHOT.findall(text) if screenshots else ():
            if Path(report).exists():
                take_screenshot(Path(report), page.parent / picture)
    return text


def differences(shown: str, printed: str) -> list[str]:
    old, new = (ROUNDING_ERROR.sub("*", text).splitlines() for text in (shown, printed))
    return list(difflib.unified_diff(old, new, "shown", "printed", n=1, lineterm=""))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, help="default: the README and every page in docs")
    parser.add_argument("--check", action="store_true", help="change nothing, and exit 1 if an output is out of date")
    parser.add_argument("--downloads", type=Path, help="the folder with real models and photos, or to fetch them to")
    args = parser.parse_args(argv)
    downloads, failed = args.downloads and args.downloads.resolve(), False
    os.environ["COLUMNS"] = str(COLUMNS)
    os.environ.pop("FORCE_COLOR", None)
    for page in args.pages or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        try:
            text = refreshed(page.resolve(), downloads, screenshots=not args.check)
        except CommandError as error:
            print(f"{page}: {error}")
            failed = True
            continue
        if not downloads and (count := text.count("<!-- needs: ")):
            print(f"{page.name}: blocks that were not run, since they need --downloads: {count}")
        if not args.check:
            page.write_text(text, "utf-8")
        elif lines := differences(page.read_text("utf-8"), text):
            print(f"{page} is out of date; run `python scripts/manual.py`.", *lines, sep="\n")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
