"""An answer's deltas, and a window's segments."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.inputs.markup import Markup
from foveal.pipeline.speech.transcript import Segment, Transcript, split_window
from tests.support.call_formats import split
from tests.support.thinker import TAGS

THINK, END_THINK, CALL, END_CALL = TAGS
BOTH = Markup("possible", {"f": {}, 'g"': {}})


def call(body):
    return f"{CALL}\n{body}\n{END_CALL}"


def called(arguments, name="f"):
    return [("call", name), ("arguments", arguments)]


NESTED = '{"a": ["}</tool_call>\\"", {"b": "\\\\"}]}'
CASES = {
    "plain": ("  a <b> <tool_ \n", [("text", "  a <b> <tool_ \n")]),
    "half a tag": (" <thi", [("text", " <thi")]),
    "a thought": (f"\n{THINK}\nhm\n{END_THINK}\n\nso ", [("reasoning", "hm"), ("text", "so ")]),
    "an empty thought": (f"{THINK}\n\n{END_THINK}\n\nso", [("text", "so")]),
    "an unfinished thought": (f"{THINK}hm </thi", [("reasoning", "hm </thi")]),
    "a late tag": (f"a {THINK}b{END_THINK}", [("text", f"a {THINK}b{END_THINK}")]),
    "a call in a thought": (THINK + call("{}"), [("reasoning", call("{}"))]),
    "brackets in strings": (call(f'{{"name": "f", "arguments": {NESTED}}}'), called(NESTED)),
    "two calls": (
        "a\n"
        + call('{"name":"f","arguments":{}}')
        + "\n"
        + call('{"name": "g\\"", "arguments": {"b": 1}}')
        + "\nz",
        [("text", "a"), *called("{}"), *called('{"b": 1}', 'g"'), ("text", "z")],
    ),
    "arguments first": (call('{"arguments": {"a": "é"}, "name": "f"}'), called('{"a": "é"}')),
    "arguments as text": (call('{"name": "f", "arguments": "{\\"a\\": 1}"}'), called('{"a": 1}')),
    "no arguments": (call('{"name": "f"}'), called("{}")),
    "no closing tag": (CALL + '{"name": "f", "arguments": {}}', called("{}")),
    "cut off": (CALL + '{"name": "f", "arguments": {"a": "b', called('{"a": "b')),
    "a bracket short": (
        call('{"name": "f", "arguments": {"a": [1}') + "z",
        [*called('{"a": [1}\n'), ("text", "z")],
    ),
    "an unknown tool": (text := "a " + call('{"name": "h", "arguments": {}}') + " z", [("text", text)]),
    "no JSON": (call("f(1)"), [("text", call("f(1)"))]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_answer_is_split_alike_whole_and_by_character(name):
    text, expected = CASES[name]
    assert split(BOTH, text) == split(BOTH, *text) == split(BOTH, *text, "") == expected


def test_only_the_tags_that_are_looked_for_count():
    text = f"{THINK}a{END_THINK}" + call('{"name": "f", "arguments": {}}')
    assert split(Markup(), *text) == [("text", text)]
    assert split(Markup("open"), *text[len(THINK) :]) == [
        ("reasoning", "a"),
        ("text", text.partition(END_THINK)[2]),
    ]


words = st.sampled_from([THINK, END_THINK, CALL, END_CALL, '{"name": "f", "arguments": {', *'{}[]"\\ \n<a'])


@given(st.lists(words, max_size=14).map("".join), st.lists(st.integers(0, 80)))
def test_the_pieces_do_not_depend_on_how_the_text_is_cut(text, cuts):
    assert split(BOTH, *(text[start:end] for start, end in pairwise([0, *sorted(cuts), None]))) == split(
        BOTH, text
    )


@given(st.dictionaries(st.text(), st.recursive(st.text() | words, st.lists, max_leaves=4), max_size=3))
def test_any_arguments_come_through_as_they_were_written(arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    assert split(BOTH, *call(f'{{"name": "f", "arguments": {text}}}')) == called(text)


@pytest.mark.parametrize(
    ("tokens", "times", "covered"),
    [
        ([100, 1, 110, 112, 2, 130], [(0, 10), (12, 30)], 50),
        ([100, 1, 110, 112, 2], [(0, 10)], 10),
        ([100, 1, 110, 110], [(0, 10)], 10),
        ([103, 1, 110], [(3, 10)], 50),
        ([100, 1, 2], [(0, 50)], 50),
        ([], [(0, 50)], 50),
    ],
)
def test_a_segment_that_the_window_cuts_off_is_left_for_the_next(tokens, times, covered):
    segments, reached = split_window(tokens, 100, 50)
    assert ([(segment.start, segment.end) for segment in segments], reached) == (times, covered)


def test_what_was_said_stays_text_in_subtitles():
    scores = dict.fromkeys(
        ["id", "seek", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob"], 0
    )
    transcript = Transcript(
        segments=[Segment(start=59.9996, end=3661.5, text=" <b>&\n\n--> a", tokens=[], **scores)]
    )
    assert transcript.as_vtt() == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\n&lt;b&gt;&amp; --&gt; a\n\n"
    assert transcript.as_srt() == "1\n00:01:00,000 --> 01:01:01,500\n<b>& -> a\n\n"
