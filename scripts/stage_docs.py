"""Copy the manual into one folder for the site's generator: python scripts/stage_docs.py FOLDER

The pages link to the changelog, examples and other files outside docs/, as plain Markdown must. A site cannot, so each
such file is copied in too, and the link is pointed at the copy.
"""

import os
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`\n]*`|\]\((?!\w+:)(?P<target>[^)#\s]+)", re.MULTILINE | re.DOTALL
)
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def place(source: Path) -> Path:
    """Return where a file or folder of the repository goes in the site."""
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS)
    copy = "repository" / source.relative_to(ROOT)
    if source.is_dir():
        return copy / "index.md"
    return copy.with_name(f"{copy.name}.md") if source.suffix == ".py" else copy


def markdown(source: Path) -> str:
    """Return the page that shows a folder, a Python file or a Markdown file."""
    heading = f"{UNSEARCHED}# `{source.relative_to(ROOT).as_posix()}`\n\n"
    if source.is_dir():
        names = sorted(entry.name for entry in source.iterdir() if not entry.name.startswith((".", "__")))
        return heading + "".join(f"- [`{name}`]({name})\n" for name in names)
    text = source.read_text(encoding="utf-8")
    return f"{heading}````python\n{text}````\n" if source.suffix == ".py" else text


def stage(source: Path, folder: Path) -> None:
    """Put `source` into `folder`, and everything that it links to."""
    copy = folder / place(source)
    if copy.exists():
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    if copy.suffix != ".md":
        shutil.copyfile(source, copy)
        return
    copy.touch()  # Pages link to each other in circles.

    def relink(match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        target = ((source if source.is_dir() else source.parent) / match["target"]).resolve()
        if not target.exists():
            sys.exit(f"{source.relative_to(ROOT)} links to {match['target']}, which does not exist.")
        stage(target, folder)
        return "](" + Path(os.path.relpath(folder / place(target), copy.parent)).as_posix()

    copy.write_text(CODE_OR_LINK.sub(relink, markdown(source)), encoding="utf-8")


if __name__ == "__main__":
    for file in sorted(DOCS.rglob("*.*")):
        stage(file, Path(sys.argv[1]))
