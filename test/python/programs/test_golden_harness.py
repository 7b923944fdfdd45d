"""How test/golden judges errors, on recorded cases under other names."""

import json

import harness
import pytest
from safetensors.numpy import load_file

import quant_peft


def read_case(family, name):
    index = harness.OWN_CASES / f"{family}.json"
    (case,) = (each for each in json.loads(index.read_text()) if each["name"] == name)
    return case | {"name": "other"}, load_file(index.with_suffix(".safetensors"))


def refuse_with(message):
    def compiler(*_):
        raise quant_peft.CompileError(message)

    return compiler


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("error: has axis 2, expected one in [-2, 2)", "pass"),
        ("error: has 4 indices on axis 0, expected at most the 3 of the updates", "FAIL"),
        ("error: the tiled target lacks 'quant_peft.scatter'; use another", "FAIL"),
    ],
)
def test_an_error_case_needs_its_own_message(message, verdict):
    case = read_case("scatter", "error_axis")
    assert harness.run_case(*case, [], refuse_with(message))[0] == verdict


def test_only_a_case_from_elsewhere_may_lack_a_message():
    case, tensors = read_case("scatter", "source_0")
    case |= {"error": "RuntimeError"}
    assert harness.run_case(case, tensors, [], refuse_with("it crashed"))[0] == "FAIL"
    outcome = harness.run_case(case, tensors, [], refuse_with("error: a new rule"))
    assert outcome == ("pass", None)
    assert harness.judge_own_case(case, tensors, *outcome)[0] == "FAIL"
