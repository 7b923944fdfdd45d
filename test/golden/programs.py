"""The quant_peft program for each kind of recorded case."""

from collections import namedtuple

Value = namedtuple("Value", "name shape element")
ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Unsupported(Exception):
    pass


def spell(value):
    return f"tensor<{''.join(f'{extent}x' for extent in value.shape)}{value.element}>"


class Program:
    def __init__(self, case, inputs, expected):
        self.params, self.expected = case["params"], expected
        self.format = self.params.get("method") or f"int{self.params.get('bits')}"
        self.code = f"i{self.params.get('bits', 4)}"
        self.inputs = {
            role: Value(f"%arg{index}", array.shape, ELEMENTS.get(array.dtype.name, self.code))
            for index, (role, array) in enumerate(inputs.items())
        }
        self.lines = []

    def scheme(self, scale):
        plain = self.format == "q4_0" or scale.element == "f32"
        return f"<{self.format}>" if plain else f"<{self.format}:scale={scale.element}>"

    def add(self, syntax, operands, *results):
        values = [Value(f"%v{len(self.lines)}_{i}", *result) for i, result in enumerate(results)]
        types = f"({', '.join(map(spell, operands))}) -> ({', '.join(map(spell, values))})"
        self.lines.append(f"{', '.join(v.name for v in values)} = quant_peft.{syntax} : {types}")
        return values

    def quantize(self, w, axes):
        shape = [1 if axis in axes else extent for axis, extent in enumerate(w.shape)]
        syntax = f"quantize {self.scheme(w)} {w.name} along {axes}"
        return self.add(syntax, [w], (w.shape, self.code), (shape, w.element))

    def simulate(self, w, axes):
        result = w._replace(name=f"%v{len(self.lines)}")
        syntax = f"simulate_quant {self.scheme(w)} {w.name} along {axes}"
        self.lines.append(f"{result.name} = quant_peft.{syntax} : {spell(w)}")
        return result

    def layer(self, role, equation, kernel, scale, bias):
        x = self.inputs["x"]
        syntax = ("int_" if scale else "") + ("einsum" if equation else "dense")
        syntax += f" {self.scheme(scale)}" if scale else ""
        syntax += f' "{equation}"' if equation else ""
        syntax += f" {x.name}, {kernel.name}" + (f" scale {scale.name}" if scale else "")
        syntax += f" bias {bias.name}" if bias else ""
        operands = [value for value in (x, kernel, scale, bias) if value]
        return self.add(syntax, operands, (self.expected[role].shape, "f32"))[0]

    def finish(self, results):
        def named(values):
            return (
                (value, f'{spell(value)} {{quant_peft.name = "{role}"}}')
                for role, value in values.items()
            )

        arguments = ", ".join(f"{value.name}: {text}" for value, text in named(self.inputs))
        returned = ", ".join(text for _, text in named(results))
        names, types = (
            ", ".join(v.name for v in results.values()),
            ", ".join(map(spell, results.values())),
        )
        return "\n".join(
            [
                f"func.func @main({arguments}) -> ({returned}) {{",
                *self.lines,
                f"return {names} : {types}",
                "}",
            ]
        )


def quantize(p):
    return dict(
        zip(("q", "scale"), p.quantize(p.inputs["w"], p.params["reduce_axes"]), strict=True)
    )


def dequantize(p):
    q, scale = p.inputs["q"], p.inputs["scale"]
    syntax = f"dequantize {p.scheme(scale)} {q.name}, {scale.name}"
    return {"w": p.add(syntax, [q, scale], (q.shape, scale.element))[0]}


def int_layer(p):
    return {"y": p.layer("y", p.params.get("einsum"), *map(p.inputs.get, ("q", "scale", "bias")))}


def simulate(p):
    w = p.inputs["w"]
    if p.format in ("int4", "int8"):
        return {"y": p.simulate(w, p.params["reduce_axes"])}
    if p.format != "q4_0":
        raise Unsupported(f"there is no scheme for the method {p.format}")
    if w.shape[-1] % 32:
        raise Unsupported("the scheme q4_0 allows a short block, which gemma.peft's method refuses")
    return {"y": p.simulate(w, [len(w.shape) - 1])}


def module(p):
    results = {}
    for role, name in ("y0", "Dense_0"), ("y1", "Dense_0"), ("y2", "Dense_1"), ("y3", "Einsum_0"):
        kernel, scale = p.inputs[f"{name}/kernel"], None
        axes = list(range(len(kernel.shape) - 1))
        if "method" in p.params:
            kernel = p.simulate(kernel, axes)
        else:
            kernel, scale = p.quantize(kernel, axes)
            results |= {f"{name}/kernel": kernel, f"{name}/scale": scale}
        equation = p.params["einsum"] if name == "Einsum_0" else None
        results[role] = p.layer(role, equation, kernel, scale, p.inputs[f"{name}/bias"])
    return results


WRITERS = {
    "dequantize": dequantize,
    "int_dense": int_layer,
    "int_einsum": int_layer,
    "int_module": module,
    "quantize": quantize,
    "simulate": simulate,
    "simulate_module": module,
}


def write_program(case, inputs, expected):
    if case["op"] not in WRITERS:
        raise Unsupported(f"the dialect has no op for {case['op']}")
    program = Program(case, inputs, expected)
    return program.finish(WRITERS[case["op"]](program))
