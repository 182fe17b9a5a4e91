"""Finds the parts of a text that must stay as written.

Code is often pasted without a fence, so the rules err towards protecting too much: that only
costs a variant.
"""

import re

HIDDEN = "\0"
HAN = "\u3400-\u9fff"

# A block that is never closed runs to the end of the text.
_BLOCK = re.compile(
    r"(`{3,}|~{3,}).*?(?:\1|\Z)"
    r"|<(code|pre|script|style)\b.*?(?:</\2>|\Z)"
    r"|\$\$.*?(?:\$\$|\Z)"
    r"|\\\[.*?(?:\\\]|\Z)"
    r"|\\begin\{.*?(?:\\end\{\w+\*?\}|\Z)",
    re.DOTALL,
)
_PARAGRAPH = re.compile(r"(?<![^\n\0])(?:[^\n\0]*[^\s\0][^\n\0]*\n?)+")
_CODE_LINE = re.compile(
    r"^(?: {2,}|\t)(?![-*•] |\d+[.)] )\S"  # indented, but not a list item
    r"|^(?:>>>|\$|#!|#include|#define|//|/\*|\||Traceback|\w+(?:Error|Exception):)"
    r"|[{};][ \t\r]*$"
    r"|^[\w.\[\]'\", ]{1,60} ?(?:[-+*/:]?=|<-) ?\S"  # an assignment
    r"|^[\w.]+\(.*\)[ \t\r]*$"  # a call
    r"|^(?:def|class|if|elif|else|for|while|try|except|with)\b.*:[ \t\r]*$"
    r"|^(?:import|from|return|echo|sudo|pip|npm|git|docker|make|cd|ls|rm|cat|grep|find|curl)"
    r" [^\n.?!]*(?:\.\w[^\n.?!]*)*$"
    r"|^(?i:select|delete)\b.{1,200} (?i:from \S+(?: where|;|[ \t\r]*$))",
    re.MULTILINE,
)
_INLINE = re.compile(
    r"(`{1,2})[^`]+\1"
    r"|\$[^\s$](?:[^$\n]{0,300}[^\s$])?\$(?!\d)"  # mathematics, but not "$5 and $6"
    r"|\\\(.{1,300}?\\\)"
    r"|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}|\[[^\[\]]*\]|<[^<>\n]{1,300}>"
    r"|(?<![A-Za-z0-9_])[A-Za-z0-9_.]{1,80}\((?:[^()\n]|\([^()\n]*\))*\)"
    r"|\b(?:SELECT|INSERT|UPDATE|DELETE|CREATE|def|lambda) [^\n]*"
    r"|[A-Za-z_]{1,40} ?(?:[-+*/<>!=]?=|[<>*+]|->|=>) ?[A-Za-z0-9_]+"
    r'|"[^"]{0,2000}"|“[^“”]*”|‘[^‘’\n]*’|「[^「」]*」|『[^『』]*』|《[^《》]*》'
    r"|(?<![A-Za-z0-9])'[^'\n]*'(?![A-Za-z0-9])"
)
_RUN = re.compile(r"(?<![!-~])[!-~]*[A-Za-z0-9/]")
_NOT_A_WORD = re.compile(
    r"[_/\\@#=]|[A-Za-z0-9][.:]+[A-Za-z]|[a-z][A-Z]|^--?[A-Za-z]|^[$.][A-Za-z]"
)
NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven"
    "|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion"
    "|trillion|dozen|half|quarter|once|twice|double|triple|first|second|third|fourth|fifth|sixth"
    "|seventh|eighth|ninth|tenth|percent"
)
HAN_NUMERALS = "〇零一二两兩三四五六七八九十百千万萬亿億半"
# A number takes its unit with it: the next English word or Chinese character.
_NUMBER = re.compile(
    rf"(?:(?<![A-Za-z])[A-Za-z]*\d[\dA-Za-z]*(?:[.,:]\d+)*|\b(?i:{NUMBER_WORDS})s?\b)"
    rf"(?:[ -](?!(?i:{NUMBER_WORDS})s?\b)[A-Za-z]+\b| ?[{HAN}])?"
    rf"|[{HAN_NUMERALS}]+[{HAN}]?"
)


def hide_literals(text: str) -> str:
    """`text` at the same length, with code, mathematics, quotations and addresses hidden."""
    text = _BLOCK.sub(_hide, text)
    text = _PARAGRAPH.sub(lambda m: _hide(m) if _CODE_LINE.search(m[0]) else m[0], text)
    text = _INLINE.sub(_hide, text)
    return _RUN.sub(lambda m: _hide(m) if _NOT_A_WORD.search(m[0]) else m[0], text)


def hide_numbers(text: str) -> str:
    """`text` at the same length, with numbers in digits or words hidden, and their units."""
    return _NUMBER.sub(_hide, text)


def _hide(match: re.Match[str]) -> str:
    return "\n".join(HIDDEN * len(line) for line in match[0].split("\n"))
