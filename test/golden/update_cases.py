"""The programs for the families scatter and prune."""

import json

from program import spell, types


def scatter(p):
    data, indices, updates = (p.inputs[role] for role in ("data", "indices", "updates"))
    kind = p.params["reduction"].replace("none", "replace")
    text = f"quant_peft.scatter {kind} {updates.name} into {data.name} at {indices.name}"
    text += f" axis {p.params['axis']}" + " wrap_negative" * (p.params["semantics"] == "onnx")
    return {"y": p.emit(f"{text} : {types(updates, data, indices)}", (data.shape, data.element))}


def describe_options(p):
    kinds = {array.dtype.name for array in p.arrays.values()}
    codes = " as unsigned" if "uint8" in kinds else " as signed" if "int8" in kinds else ""
    return f"ratio {p.params['ratio']:.17e}{codes}"


def magnitude_prune(p):
    x = p.inputs["x"]
    text = f"quant_peft.prune magnitude {x.name} {describe_options(p)} : {spell(x)}"
    y, quantile = p.emit(text, (x.shape, x.element), ((), "f32"))
    return {"y": y, "quantile": quantile}


def random_prune(p):
    x, u = p.inputs["x"], p.inputs["u"]
    text = f"quant_peft.prune random {x.name} {describe_options(p)} with {u.name} : {types(x, u)}"
    return {"y": p.emit(text, (x.shape, x.element))}


def reset_optimizer(p):
    params, keys = p.params["reset_params"], p.params["state_keys"]
    state = {role: value for role, value in p.inputs.items() if not role.startswith("u/")}
    named = ", ".join(f'"{role}" = {value.name} : {spell(value)}' for role, value in state.items())
    text = f"quant_peft.reset_optimizer {p.params['method']} {{{named}}}"
    text += f" params {json.dumps(params)} keys {json.dumps(keys)} {describe_options(p)}"
    roles = (f"u/{param}/{key}" for param in params for key in keys)
    if draws := [p.inputs[role] for role in roles if role in p.inputs]:
        text += f" with ({', '.join(value.name for value in draws)} : {types(*draws)})"
    results = p.emit(text, *((value.shape, value.element) for value in state.values()))
    return dict(zip(state, results if len(state) > 1 else [results], strict=True))


WRITERS = {
    "magnitude_prune": magnitude_prune,
    "random_prune": random_prune,
    "reset_optimizer": reset_optimizer,
    "scatter": scatter,
}
