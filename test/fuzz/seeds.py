"""Writes the inputs that the fuzzers start from into a folder for each."""

import struct
import sys
from pathlib import Path

TEST = Path(__file__).resolve().parents[1]


def find_modules():
    for folder in "Conversion/StablehloToLinalg", "Dialect/StablehloReader":
        for path in sorted((TEST / folder).glob("*.mlir")):
            lines = [line for line in path.read_text().splitlines() if "//" not in line]
            for function in "\n".join(lines).split("\nfunc.func ")[1:]:
                yield f"func.func {function}".encode()


def find_manifests():
    for path in sorted((TEST / "compat").rglob("*.qpf")):
        data = path.read_bytes()
        offset, size = struct.unpack_from("<QQ", data, 16)
        yield data[offset : offset + size]
        yield data


def find_safetensors():
    return [p.read_bytes() for p in TEST.rglob("*.safetensors") if p.stat().st_size < 3000]


SEEDS = {
    "einsum": lambda: [b"\2\2ab,bc->ac", b"\3\3...i,imn->...mn", b"\3\2 b t d , v d"],
    "qpf": find_manifests,
    "safetensors": find_safetensors,
    "scheme": lambda: [b"int4:group=32:asym", b"int8:channel", b"q4_0", b"q4_1", b"nf4", b"sfp8"],
    "stablehlo": find_modules,
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[name]()):
        (folder / f"seed-{number}").write_bytes(seed)
