"""Adapts pages that are written for reading in the repository to the site."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")  # A link from a page to a file that is not under docs/.


def on_files(files: Files, config: Any) -> Files:
    """The README is the home page, and each file that a page links to gets an unlisted page."""
    linked = {name for page in files.documentation_pages() for name in OUTSIDE.findall(page.content_string)}
    for name in linked - {"README.md"}:
        text = (ROOT / name).read_text()
        content = text if name.endswith(".md") else f"# {name}\n\n````{Path(name).suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, _page_of(name), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    files.append(File.generated(config, "index.md", content=(ROOT / "README.md").read_text().replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(lambda link: f"]({_page_of(link[1])}", markdown)


def _page_of(name: str) -> str:
    return "index.md" if name == "README.md" else f"source/{name}.md"


class SharedArguments(griffe.Extension):
    """In `a, b: text`, Griffe would take `b` for the type of `a`, unless the space is a no-break one."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            names = re.compile(r"^    \w+(, \w+)+:", re.MULTILINE)
            obj.docstring.value = names.sub(lambda match: match[0].replace(", ", ",\xa0"), obj.docstring.value)
