"""Case folding and word characters as of Unicode 15.0 (Python 3.12), on every Python version.

Each Python release brings a newer Unicode database. A model must tokenize identically in
training and in serving, so characters that were assigned later count as unassigned.
"""

import re
import unicodedata
from functools import cache

# Assigned in Unicode 15.1 to 17.0. test_values.py fails on a Python version that adds more.
_NEWER_FOLDED_RANGES = (
    r"\u1c89\ua7cb-\ua7cf\ua7d2\ua7d4\ua7da-\ua7f1\U00010d50-\U00010d65\U00016ea0-\U00016eb8"
    r"\U0001ccd6-\U0001ccf9"
)
_NEWER_BMP_WORD_RANGES = (
    r"\u088f\u0897\u0c5c\u0cdc\u1acf-\u1aeb\u1c89\u1c8a\ua7cb-\ua7cf\ua7d2\ua7d4\ua7da-\ua7f1"
)
_NEWER_ASTRAL_WORD_RANGES = (
    r"\U000105c0-\U000105f3\U00010940-\U00010959\U00010d40-\U00010d85\U00010ec2-\U00010ec7"
    r"\U00011380-\U000113d3\U000116d0-\U000116e3\U00011bc0-\U00011bf9\U00011db0-\U00011de9"
    r"\U00013460-\U000143fa\U00016100-\U00016139\U00016d40-\U00016d79\U00016ea0-\U00016ed3"
    r"\U00016ff2-\U00016ff6\U000187f8-\U000187ff\U00018cff\U00018d09-\U00018df2"
    r"\U0001ccd6-\U0001ccf9\U0001e5d0-\U0001e6ff\U0002b73a-\U0002b73f\U0002cea2-\U0002cead"
    r"\U0002ebf0-\U0002ee5d\U000323b0-\U00033479"
)


@cache
def _compile_fold_pattern() -> re.Pattern[str]:
    return re.compile(f"([{_NEWER_FOLDED_RANGES}])")


@cache
def _compile_word_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the pattern of one newer word character, and that of a word."""
    # `re` tests astral ranges one by one, so the lookbehind runs only after one coarse range.
    newer_pattern = (
        rf"[{_NEWER_BMP_WORD_RANGES}\U00010000-\U0010ffff]"
        rf"(?<=[{_NEWER_BMP_WORD_RANGES}{_NEWER_ASTRAL_WORD_RANGES}])"
    )
    # \w excludes combining marks, which Hindi and Thai words contain.
    combining_characters = "".join(
        char for char in map(chr, range(0x300, 0x2000)) if unicodedata.category(char)[0] == "M"
    )
    word_pattern = rf"[\w{combining_characters}]+|[\u2600-\u27bf\U0001f300-\U0001faff]"
    return re.compile(newer_pattern), re.compile(word_pattern)


def fold_case(text: str) -> str:
    """Return `text` in normalization form NFKC, case-folded."""
    segments = _compile_fold_pattern().split(text)  # odd indices hold newer characters
    if len(segments) == 1:
        return unicodedata.normalize("NFKC", text).casefold()
    segments[::2] = [unicodedata.normalize("NFKC", segment).casefold() for segment in segments[::2]]
    return "".join(segments)


def find_words(text: str) -> list[str]:
    """Return the runs of word characters in `text`, and each emoji."""
    newer_pattern, word_pattern = _compile_word_patterns()
    return word_pattern.findall(newer_pattern.sub(" ", text))
