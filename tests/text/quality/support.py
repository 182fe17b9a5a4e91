"""Made-up prose, and the issues of a DataModule by kind."""

import numpy as np

_WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in ("n", "ra", "st", "lo")]


def prose(seed, words=60):
    return " ".join(np.random.default_rng(seed).choice(_WORDS, words)) + "."


def edited(text):
    """With one word changed, in other case and punctuation."""
    words = text.upper().replace(".", "!").split()
    words[len(words) // 2] = "changed"
    return "  ".join(words)


def found(data, kind):
    return [issue.item for issue in data.report if issue.issue == kind]


def pairs(data, kind):
    findings = (finding for finding in data.report.findings if finding.kind == kind)
    return [pair for f in findings for pair in zip(f.items, f.twins, strict=True)]
