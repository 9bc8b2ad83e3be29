"""Brings what the pages link to outside docs/ into the site, so that one link works there and in the repository."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
_OUTSIDE = ("README.md", "CONTRIBUTING.md", "examples/*.*", "tests/data/*")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in (path for pattern in _OUTSIDE for path in sorted(ROOT.glob(pattern))):
        address = "index.md" if path.name == "README.md" else path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, address, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../README.md", "](index.md").replace("](../", "](").replace("](docs/", "](")
