"""Serving: many clients against llama.cpp, and adapters, cached turns and drafts against none.

The clients' requests arrive together, and are decoded greedily and without drafts.
"""

import contextlib
import dataclasses
import difflib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from llm import GENERATED, OPTIONS, PEER
from llm_models import CONFIGS, draw_adapter, find_model_with_tokenizer
from processes import in_own_process
from quant_peft.adapters.adapter import Adapter
from quant_peft.language import CompileOptions
from quant_peft.training.recipe import Recipe
from serve_answers import Answer, compute_decode_rate, compute_total_rate, compute_wait
from serve_ours import OurServer
from serve_peer import PeerServer
from timing import SETTLE_SECONDS, Row

SIZE, CLIENTS, PROMPT, ROUNDS = "1b", 8, 128, 3
CHECKED_TOKENS, CHECKED_CANDIDATES = 3, 20
TOLERANCE = 0.1
"""Of the logits' standard deviation, for the worst client. Each side rounds in its own way."""
FIRST_TURN, NEXT_MESSAGE, PAGE = 512, 32, 32

CHAT_MODEL, CHAT_TOKENS, CHAT_ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 9
PASSAGE = (
    "The ferry leave the north pier at seven on Monday morning and reaches the island two hours "
    "later. Passengers with bicycles should board first and leave them on the lower deck. The cafe "
    "on the upper deck sells tea, soup and sandwiches, but it do not take cards. If the wind is "
    "too strong, the captain may delay the crossing, and the harbor office will then send a "
    "message to everyone who have a ticket. The last boat back leaves at six in the evening, and "
    "there is only one small hotel on the island, so please do not miss it."
)
"""With three mistakes."""
EDIT = f"Correct the grammar of this text:\n\n{PASSAGE}"
QUESTION = "Why do we have seasons, and how do they differ between the two hemispheres?"

Figure = Callable[[Sequence[Answer]], float]
Rounds = list[list[Answer]]
_RANDOM = np.random.default_rng(0)


def draw_prompts(count: int = CLIENTS, length: int = PROMPT) -> list[list[int]]:
    """New ones each time, so that no side has a prefix of them in its cache."""
    return _RANDOM.integers(0, CONFIGS[SIZE]["vocab_size"] - 1, (count, length)).tolist()


def start_ours(adapters: Sequence[Adapter] = ()) -> contextlib.AbstractContextManager[OurServer]:
    model = find_model_with_tokenizer(SIZE, "q4_0")
    options = dataclasses.replace(OPTIONS, sequences=CLIENTS)
    return in_own_process(OurServer, model, options, False, adapters)


def serve_in_turns(*sides: OurServer | PeerServer) -> list[Rounds]:
    results: list[Rounds] = [[] for _ in sides]
    for _ in range(ROUNDS):
        prompts = draw_prompts()
        for side, rounds in zip(sides, results, strict=True):
            time.sleep(SETTLE_SECONDS)
            rounds.append(answers := side.answer(prompts, GENERATED))
            if any(len(each.tokens) != GENERATED for each in answers):
                raise RuntimeError(f"an answer does not have {GENERATED} tokens")
    return results


def compare(
    case: str, figure: Figure, sides: Sequence[Rounds], peer_name: str, target: float | None
) -> Row:
    ours, peer = (statistics.median(map(figure, rounds)) for rounds in sides)
    if figure is compute_wait:
        return Row(case, "ms", ours, peer, peer_name, peer / ours, target)
    return Row(case, "tok/s", ours, peer, peer_name, ours / peer, target)


def measure_error(ours: OurServer, judge: OurServer | PeerServer) -> float:
    """Of our log-probabilities. Tokens would tell little, since a random model repeats one."""
    prompts = draw_prompts()
    scores = ours.score(prompts, CHECKED_TOKENS, CHECKED_CANDIDATES)
    logits = judge.compute_logits(prompts, [[each.token for each in own] for own in scores])
    top = np.array([[each.top for each in own] for own in scores])
    expected = logits - np.log(np.exp(logits, dtype=np.float64).sum(-1, keepdims=True))
    errors = top[..., 1] - np.take_along_axis(expected, top[..., 0].astype(int), -1)
    return float(np.sqrt(np.mean(errors**2, axis=(1, 2))).max() / logits.std())


def check_scores(ours: OurServer, judge: OurServer | PeerServer, judge_name: str) -> None:
    if not (error := measure_error(ours, judge)) < TOLERANCE:
        raise RuntimeError(f"a client's logits differ from those of {judge_name} by {error:.1%}")


def measure_clients() -> Iterator[Row]:
    model = find_model_with_tokenizer(SIZE, "q4_0")
    with (
        start_ours() as ours,
        in_own_process(PeerServer, model, CLIENTS, PROMPT + GENERATED) as peer,
    ):
        setting = peer.choose_setting(draw_prompts(), GENERATED)
        check_scores(ours, peer, "llama.cpp")
        sides = serve_in_turns(ours, peer)
    for case, figure, target in (
        ("8-clients", compute_total_rate, 2.0),
        ("8-clients-first-token", compute_wait, 1.0),
        ("8-clients-decode", compute_decode_rate, None),
    ):
        yield dataclasses.replace(compare(case, figure, sides, PEER, target), note=setting)


def measure_adapters() -> Iterator[Row]:
    adapters = [draw_adapter(SIZE, Recipe.rank, seed) for seed in range(CLIENTS)]
    with start_ours(adapters) as adapted, start_ours() as plain:
        check_scores(adapted, adapted, "its adapter alone")
        if measure_error(adapted, plain) < 2 * TOLERANCE:
            raise RuntimeError("the adapters hardly change the logits")
        sides = serve_in_turns(adapted, plain)
    yield compare("8-adapters", compute_total_rate, sides, "ours without adapters", 0.8)
    yield compare("8-adapters-decode", compute_decode_rate, sides, "ours without adapters", None)


def measure_second_turn() -> Iterator[Row]:
    """The wait for its first token, against that for a new prompt of the same length."""
    continued: Rounds = []
    fresh: Rounds = []
    with start_ours() as ours:
        for _ in range(ROUNDS):
            (first,), (message,) = draw_prompts(1, FIRST_TURN), draw_prompts(1, NEXT_MESSAGE)
            history = first + ours.answer([first], GENERATED)[0].tokens
            continued.append(ours.answer([history + message], 1))
            fresh.append(ours.answer(draw_prompts(1, len(history + message)), 1))
            if (again := len(history) - continued[-1][0].cached_tokens) > PAGE:
                raise RuntimeError(f"the second turn reads {again} tokens of the first again")
    row = compare("second-turn", compute_wait, [continued, fresh], "ours reading all again", None)
    yield dataclasses.replace(row, note=f"{len(history) - again} of {len(history)} tokens cached")


def check_edit(text: str) -> None:
    likeness = difflib.SequenceMatcher(None, PASSAGE.split(), text.split(), False).ratio()
    if not 0.9 < likeness < 1:
        raise RuntimeError(f"the model does not edit the passage, but writes: {text}")


def measure_drafts(case: str, message: str, target: float) -> Iterator[Row]:
    """The rate after the first token, since drafts have no part in reading the prompt."""
    prompts = [[{"role": "user", "content": message}]]
    sides: list[Rounds] = [[], []]
    with (
        in_own_process(OurServer, CHAT_MODEL, CompileOptions(), True) as drafting,
        in_own_process(OurServer, CHAT_MODEL, CompileOptions(), False) as plain,
    ):
        got, expected = (x.answer(prompts, CHAT_TOKENS, True)[0].text for x in (drafting, plain))
        if got != expected:
            raise RuntimeError(f"drafts change the text from {expected!r} to {got!r}")
        if message == EDIT:
            check_edit(got)
        for _ in range(CHAT_ROUNDS):
            for side, rounds in zip((drafting, plain), sides, strict=True):
                time.sleep(SETTLE_SECONDS)
                rounds.append(side.answer(prompts, CHAT_TOKENS, True))
    yield compare(case, compute_decode_rate, sides, "ours without drafts", target)


MEASUREMENTS: dict[tuple[str, ...], Callable[[], Iterator[Row]]] = {
    ("8-clients", "8-clients-first-token", "8-clients-decode"): measure_clients,
    ("8-adapters", "8-adapters-decode"): measure_adapters,
    ("second-turn",): measure_second_turn,
    ("copying",): functools.partial(measure_drafts, "copying", EDIT, 1.6),
    ("free-text",): functools.partial(measure_drafts, "free-text", QUESTION, 0.97),
}


def run(only: re.Pattern[str]) -> Iterator[Row]:
    for cases, measure in MEASUREMENTS.items():
        if any(map(only.search, cases)):
            yield from (row for row in measure() if only.search(row.case))
