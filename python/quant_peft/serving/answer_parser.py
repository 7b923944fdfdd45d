"""Splits an answer, as it arrives, into reasoning, content and calls of tools."""

from dataclasses import dataclass, field

from quant_peft.serving.call_formats import Call, CallFormat, Schemas, parse_calls

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


def _find_certain_end(text: str, marker: str) -> int:
    """Where `marker` starts or may yet start, or the white space before that."""
    if (start := text.find(marker)) < 0:
        places = range(max(0, len(text) - len(marker)), len(text) + 1)
        start = next(place for place in places if marker.startswith(text[place:]))
    return len(text[:start].rstrip())


class AnswerParser:
    """It holds back what may be the start of a marker. Calls come with the last piece."""

    def __init__(self, is_thinking: bool, format: CallFormat | None, schemas: Schemas) -> None:
        """`is_thinking` if the prompt has opened the reasoning. No `format` means no calls."""
        self._format, self._schemas = format, schemas
        self._state = "reasoning" if is_thinking else "start"
        self._skips_space = is_thinking
        self._held = ""

    def add(self, text: str, is_last: bool) -> Parts:
        self._held += text
        parts = Parts()
        if self._state == "start":
            self._read_start(is_last)
        if self._state == "reasoning":
            parts.reasoning = self._read_reasoning(is_last)
        if self._state == "answer":
            self._read_start_of_answer(is_last)
        if self._state == "content":
            parts.content = self._read_content(is_last)
        if self._state == "calls" and is_last and self._format:
            parts.calls, rest = parse_calls(self._held, self._format, self._schemas)
            parts.content += rest if rest.strip() else ""
        return parts

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _skip_space_after_marker(self) -> None:
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held

    def _pass_marker(self, marker: str, state: str) -> None:
        self._held = self._held.partition(marker)[2]
        self._state, self._skips_space = state, True

    def _read_start(self, is_last: bool) -> None:
        if (text := self._held.lstrip()).startswith(THINK_OPENER):
            self._pass_marker(THINK_OPENER, "reasoning")
        elif is_last or not THINK_OPENER.startswith(text):
            self._state = "answer"

    def _read_reasoning(self, is_last: bool) -> str:
        self._skip_space_after_marker()
        if is_last and THINK_CLOSER not in self._held:
            return self._take(len(self._held))
        reasoning = self._take(_find_certain_end(self._held, THINK_CLOSER))
        if THINK_CLOSER in self._held:
            self._pass_marker(THINK_CLOSER, "answer")
        return reasoning

    def _read_start_of_answer(self, is_last: bool) -> None:
        self._skip_space_after_marker()
        if (text := self._held.lstrip()) or is_last:
            has_no_opener = self._format is not None and not self._format.opener
            self._state = "calls" if has_no_opener and text.startswith("{") else "content"

    def _read_content(self, is_last: bool) -> str:
        openers = self._format.openers if self._format else ()
        if any(opener in self._held for opener in openers):
            self._state = "calls"
        elif is_last or not openers:
            return self._take(len(self._held))
        return self._take(min(_find_certain_end(self._held, opener) for opener in openers))
