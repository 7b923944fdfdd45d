"""The programs for the family prng. Results that are keys leave a function as their words."""

import itertools

from program import spell, types

VERSIONS = {"current": "pallas", "2024": "pallas_2024"}


def key_type(generator):
    return f"!quant_peft.key<{generator}>"


def take_key(p, generator="threefry"):
    words = p.inputs["key"]
    shape = words.shape[: -2 if generator == "pallas" else -1]
    p.inputs["key"] = words._replace(shape=shape, element=key_type(generator))
    return p.inputs["key"]


def convert(p, op, value, shape, element, operands=""):
    text = f"quant_peft.{op} {value.name} {operands} : {spell(value)} -> $0"
    return p.emit(text, (shape, element))


def add_fold_in(p, key):
    data = p.inputs["data"]
    text = f"quant_peft.fold_in {key.name}, {data.name} : {types(key, data)}"
    return p.emit(text, (data.shape, key.element))


def block_function(op):
    def write(p):
        key, counter = p.inputs["key"], p.inputs["counter"]
        text = f"quant_peft.{op} {key.name}, {counter.name} : {types(key, counter)}"
        return {"out": p.emit(text, (counter.shape, "i32"))}

    return write


def key(p):
    seed = p.inputs["seed"]
    if not p.params["x64"]:
        seed = p.emit(f"arith.trunci {seed.name} : {spell(seed)} to $0", (seed.shape, "i32"))
    return {"key": convert(p, "key", seed, seed.shape, key_type("threefry"))}


def split(p):
    return {"keys": convert(p, "split", take_key(p), p.params["shape"], key_type("threefry"))}


def sampler(op, *names):
    def write(p):
        element = "i1" if op == "bernoulli" else p.params.get("dtype") or f"i{p.params['width']}"
        precision = "f32" if op == "bernoulli" else element
        values = [p.constant(p.params[name], precision) for name in names]
        operands = f"({', '.join(v.name for v in values)} : {types(*values)})" if values else ""
        return {"out": convert(p, op, take_key(p), p.params["shape"], element, operands)}

    return write


def to_pallas_key(p):
    source = take_key(p)
    element = key_type(VERSIONS[p.params["version"]])
    return {"key": convert(p, "to_pallas_key", source, source.shape, element)}


def blocked_uniform(p):
    source = take_key(p)
    total, block, tile = (p.params[name] for name in ("total", "block", "tile"))
    tiling = f"total {total} block {block} tile {tile}"
    numbering = "numbering_2024" if p.params["version"] == "2024" else ""
    tiles = [whole // part for whole, part in zip(block, tile, strict=True)]
    grid = [range(-(-whole // part)) for whole, part in zip(total, block, strict=True)]
    blocks = []
    for position in itertools.product(*grid):
        at = ", ".join(p.constant(index, "index").name for index in position)
        operands = f"{tiling} at [{at}] {numbering}"
        keys = convert(p, "blocked_fold_in", source, tiles, source.element, operands)
        blocks.append(p.reshape(keys, [1, *tiles]))
    joined = f"tensor.concat dim(0) {', '.join(b.name for b in blocks)} : ({types(*blocks)}) -> $0"
    return {
        "tile_keys": p.emit(joined, ([len(blocks), *tiles], source.element)),
        "out": convert(p, "sample_block uniform", source, total, "f32", f"{tiling} {numbering}"),
    }


def philox_stream(p):
    source = convert(p, "key", p.inputs["seed"], (), key_type("philox"))
    return {
        "key": source,
        "split": convert(p, "split", source, p.params["shape"], source.element),
        "fold_in": add_fold_in(p, source),
        "bits32": convert(p, "bits", source, p.params["shape"], "i32"),
    }


WRITERS = {
    "bernoulli": sampler("bernoulli", "p"),
    "bits": sampler("bits"),
    "blocked_uniform": blocked_uniform,
    "fold_in": lambda p: {"keys": add_fold_in(p, take_key(p))},
    "key": key,
    "normal": sampler("normal"),
    "pallas_fold_in": lambda p: {"keys": add_fold_in(p, take_key(p, "pallas"))},
    "philox4x32": block_function("philox4x32"),
    "philox_stream": philox_stream,
    "split": split,
    "threefry2x32": block_function("threefry2x32"),
    "to_pallas_key": to_pallas_key,
    "uniform": sampler("uniform", "minval", "maxval"),
}
