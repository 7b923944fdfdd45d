"""Checks that libraries depend downward only, by their links and by their includes."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADERS = ROOT / "include/quant-peft"

LAYERS = [
    ["Support"],
    ["Formats", "Runtime"],
    ["Query"],
    ["Dialect", "StablehloReader"],
    ["ExecDialect"],
    ["Builders", "TiledDialect"],
    ["Analysis", "TargetInfo"],
    ["Emitters", "Weights"],
    ["Transforms", "FromQuant", "GeneratedToLLVM", "StablehloToLinalg", "ToLinalg"],
    ["ExecToLLVM", "ExecToNVVM", "Interfaces", "ToExec", "ToTiled"],
    ["TiledToLLVM"],
    ["Target"],
    ["Pipelines"],
    ["CAPI", "Calibration"],
]
"""From the bottom. A library may use only those of earlier rows."""
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
WITHOUT_LLVM = {"Support", "Formats", "Runtime", "Query"}
SHARED_HEADERS = {
    "Conversion/Passes.h": "TargetInfo",
    "Interfaces/Models.h": "Interfaces",
    "Runtime/Format.h": "Support",
    "Runtime/qpf.h": "Runtime",
    "Runtime/qpf_engine.h": "Runtime",
    "Target/Tiled/Pallas.h": "Target",
}
"""Those whose library does not follow from their path."""
INCLUDE = re.compile(r'^#include ["<]([^">]+\.h)[">]', re.MULTILINE)
TARGET_NAME = re.compile(r"cpu|cuda|gpu|nvvm|tiled", re.IGNORECASE)


@dataclass
class Library:
    links: list[str]
    files: list[Path]


def read_libraries(listing: Path) -> dict[str, Library]:
    libraries = {}
    for line in listing.read_text().splitlines():
        name, links, *sources = line.split("\t")
        libraries[name.removeprefix("QuantPeft")] = Library(
            links.replace("QuantPeft", "").split(), [Path(each).resolve() for each in sources]
        )
    return libraries


def find_owner(header: Path, libraries: dict[str, Library]) -> str:
    """That of the source with its name, or else the lowest with a source in its folder."""
    source = header
    if header.is_relative_to(HEADERS):
        if known := SHARED_HEADERS.get(str(header.relative_to(HEADERS))):
            return known
        source = ROOT / "lib" / header.relative_to(HEADERS)
    ranked = (
        (each != source.with_suffix(".cpp"), each.parent != source.parent, HEIGHTS[name], name)
        for name, library in libraries.items()
        for each in library.files
        if each.is_relative_to(source.parent)
    )
    return min(ranked)[-1]


def find_reach(name: str, libraries: dict[str, Library]) -> set[str]:
    return {name}.union(*(find_reach(link, libraries) for link in libraries[name].links))


def check_file(path: Path, name: str, owners: dict[Path, str], reach: set[str]) -> Iterator[str]:
    text = path.read_text(encoding="utf-8")
    for include in INCLUDE.findall(text):
        owner = owners.get(ROOT / "include" / include)
        if owner and owner not in reach:
            yield f"includes {include} of {owner}, which {name} does not link"
        if include.startswith("../") and name != "Runtime":
            yield f"reaches into another folder for {include}"
        if include.startswith(("llvm/", "mlir/")) and name in WITHOUT_LLVM:
            yield f"includes {include}, but {name} links no LLVM"
    if name == "Transforms" and (found := TARGET_NAME.search(text)):
        yield f"names a target: {found[0]}"


def list_problems(libraries: dict[str, Library]) -> Iterator[str]:
    if unplaced := libraries.keys() - HEIGHTS.keys():
        yield f"add {', '.join(sorted(unplaced))} to the layers of {Path(__file__).name}"
        return
    upward = [
        f"{name} links {link}, which is not below it"
        for name, library in libraries.items()
        for link in library.links
        if HEIGHTS[link] >= HEIGHTS[name]
    ]
    if upward:
        yield from upward
        return
    headers = [
        each for top in (HEADERS, ROOT / "lib", ROOT / "runtime") for each in top.rglob("*.h")
    ]
    owners = {header: find_owner(header, libraries) for header in headers}
    sources = {path: name for name, library in libraries.items() for path in library.files}
    for path, name in (owners | sources).items():
        for problem in check_file(path, name, owners, find_reach(name, libraries)):
            yield f"{path.relative_to(ROOT)} {problem}"


if __name__ == "__main__":
    problems = list(list_problems(read_libraries(Path(sys.argv[1]))))
    sys.exit("\n".join(problems) or 0)
