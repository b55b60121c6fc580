"""Turns text into Markdown in which nothing is live, and which holds no path of the machine.

A backslash does not stop GitHub's mentions, references or links, but a code span does. So whatever is not plainly a
word or a number becomes one. Our sentences stay prose, and no caller has to say which part came from a user.
"""

import os
import re

from sdpa_harness.report.sections import Quoting, printable

_MAX_LINE = 2000
_PATH = r"(?:/[\w.+@~-]+)"
_WORDS = re.compile(r"\w+\[[0-9, ]*\]\S*|\S+")  # An element, such as out[0, 1], is one word.
_PLAIN = re.compile(r"""[^\W\d_]+(?:['-][^\W\d_]+)*[0-9]{0,2}|[-+]?[0-9][0-9,.]*(?:e[-+]?[0-9]+|-[0-9]+)?%?""")
_PUNCTUATED = re.compile(r"""([("]?)(.+?)("?\)?[,.:;?]?)""")
_OPENS_A_BLOCK = re.compile(r"^(?:[0-9]+(?=[.)](?: |$))|(?=[-+>=](?: |$)))")  # Such as a list, at the start of a line.
_SIGNS = ("=", "<", ">", "+", "-", "/", "%", ",", ";", ":", ")", ");", "),")


def without_paths(text: str) -> str:
    """Makes a path relative to the working directory or to site-packages. Of any other, it keeps the file's name."""

    def shorten(path: re.Match[str]) -> str:
        if path["here"]:
            return path["rest"].removeprefix("/") or "."
        if "-packages/" in path["rest"]:
            return path["rest"].rpartition("-packages/")[2]
        return f".../{path['rest'].rpartition('/')[2]}" if path["rest"] else "~"

    here, home = (re.escape(each.rstrip("/") or "\0") for each in (os.getcwd(), os.path.expanduser("~")))
    start = rf"(?:(?P<here>{here})(?![\w.+@~-])(?!\S*-packages/)|{home}(?![\w.+@~-])|{_PATH}(?=/\S))"
    return re.sub(rf"(?:file://|(?<![\w/.~)\]])|(?<=\s-[IL])){start}(?P<rest>{_PATH}*)", shorten, text)


def line(text: str) -> str:
    text = printable(text)
    if "/" in text:
        text = without_paths(text)
    return text if len(text) <= _MAX_LINE else f"{text[:_MAX_LINE]}..."


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code(text: str) -> str:
    text = line(text) or " "
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def code_block(command: str) -> str:
    fence = _fence(command, 3)
    return f"{fence}sh\n{line(command)}\n{fence}"


def prose(text: str) -> str:
    if isinstance(text, Quoting):
        return f"{prose(text.ours)} {code(text.theirs)}".lstrip()
    words = " ".join(map(_word, _WORDS.findall(line(text))))
    return _OPENS_A_BLOCK.sub(r"\g<0>\\", words)


def _word(word: str) -> str:
    if word in _SIGNS:
        return word
    parts = _PUNCTUATED.fullmatch(word)
    assert parts
    before, core, after = parts.groups()
    if after.startswith(")") and core.count("(") > core.count(")"):
        core, after = f"{core})", after[1:]
    return word if _PLAIN.fullmatch(core) else f"{before}{code(core)}{after}"


def cell(text: str) -> str:
    return text if text == "-" else prose(text).replace("|", "\\|")
