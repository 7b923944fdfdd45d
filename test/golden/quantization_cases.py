"""The programs for the families quantize, simulate and affine."""

import math

from program import spell


def scheme(p, scale):
    name = p.params.get("method") or f"int{p.params['bits']}"
    return f"<{name}>" if scale.element == "f32" else f"<{name}:scale={scale.element}>"


def take_codes(p):
    """Files hold an int4 in each int8."""
    p.inputs["q"] = p.inputs["q"]._replace(element=f"i{p.params['bits']}")
    return p.inputs["q"]


def add_quantize(p, w, axes):
    shape = [1 if axis in axes else extent for axis, extent in enumerate(w.shape)]
    syntax = f"quantize {scheme(p, w)} {w.name} along {axes}"
    return p.call(syntax, [w], (w.shape, f"i{p.params['bits']}"), (shape, w.element))


def add_simulate(p, w, axes=None):
    along = f" along {axes}" if axes else ""
    text = f"quant_peft.simulate_quant {p.params['method']} {w.name}{along} : {spell(w)}"
    return p.emit(text, (w.shape, w.element))


def add_layer(p, role, equation, kernel, scale, bias, path=None):
    x = p.inputs["x"]
    syntax = ("int_" if scale else "") + ("einsum" if equation else "dense")
    syntax += f" {scheme(p, scale)}" if scale else ""
    syntax += f' "{equation}"' if equation else ""
    syntax += f" {x.name}, {kernel.name}" + (f" scale {scale.name}" if scale else "")
    syntax += f" bias {bias.name}" if bias else ""
    syntax += f' at "{path}"' if path else ""
    operands = [value for value in (x, kernel, scale, bias) if value]
    return p.call(syntax, operands, (p.expected[role].shape, "f32"))


def quantize(p):
    q, scale = add_quantize(p, p.inputs["w"], p.params["reduce_axes"])
    return {"q": q, "scale": scale}


def dequantize(p):
    q, scale = take_codes(p), p.inputs["scale"]
    syntax = f"dequantize {scheme(p, scale)} {q.name}, {scale.name}"
    return {"w": p.call(syntax, [q, scale], (q.shape, scale.element))}


def int_layer(p):
    operands = take_codes(p), p.inputs["scale"], p.inputs.get("bias")
    return {"y": add_layer(p, "y", p.params.get("einsum"), *operands)}


def simulate(p):
    return {"y": add_simulate(p, p.inputs["w"], p.params.get("reduce_axes"))}


def module(p):
    results = {}
    for role, name in ("y0", "Dense_0"), ("y1", "Dense_0"), ("y2", "Dense_1"), ("y3", "Einsum_0"):
        kernel, scale = p.inputs[f"{name}/kernel"], None
        if "method" in p.params:
            kernel = add_simulate(p, kernel)
        else:
            kernel, scale = add_quantize(p, kernel, list(range(len(kernel.shape) - 1)))
            results |= {f"{name}/kernel": kernel, f"{name}/scale": scale}
        equation = p.params["einsum"] if name == "Einsum_0" else None
        results[role] = add_layer(p, role, equation, kernel, scale, p.inputs[f"{name}/bias"])
    return results


def ggml_q4_0(p):
    w = p.inputs["w"]
    along, counts = f"along [{len(w.shape) - 1}]", (*w.shape[:-1], w.shape[-1] // 32)
    parts = (w.shape, "i4"), (counts, "f16")
    q, scale = p.call(f"quantize <q4_0> {w.name} {along}", [w], *parts)
    blocks = p.call(f"pack_q4_0 {q.name}, {scale.name}", [q, scale], ((*counts, 18), "i8"))
    q, scale = p.call(f"unpack_q4_0 {blocks.name}", [blocks], *parts)
    y = p.call(f"dequantize <q4_0> {q.name}, {scale.name} {along}", [q, scale], (w.shape, "f32"))
    return {"blocks": p.reshape(blocks, (math.prod(counts), 18)), "y": y}


def affine(p):
    x, compute = p.inputs["x"], p.params["compute"]
    scale, offset = (p.constant(p.params[name], compute) for name in ("scale", "offset"))
    syntax = f"affine_quantize {x.name} scale {scale.name} offset {offset.name} in {compute}"
    return {"q": p.call(syntax, [x, scale, offset], (x.shape, "i8"))}


WRITERS = {
    "affine": affine,
    "dequantize": dequantize,
    "ggml_q4_0": ggml_q4_0,
    "int_dense": int_layer,
    "int_einsum": int_layer,
    "int_module": module,
    "quantize": quantize,
    "simulate": simulate,
    "simulate_module": module,
}
