"""What a column's name says of its values."""

import re

_ID_WORDS = {"id", "code", "key", "zip", "zipcode", "postcode", "isbn", "sku", "uuid", "guid"}
# These name an id only at the end: "account_number", but not "number_of_rooms".
_NUMBERING_WORDS = {"number", "no", "nr"}
_MEASURE_WORDS = {
    *("n", "num", "count", "cnt", "total", "sum", "mean", "avg", "median", "min", "max", "std"),
    *("length", "len", "size", "freq", "rate", "ratio", "score", "age", "per", "of"),
}
# Too many English words end in "id" (paid, humid, grid) to go by that ending alone.
_GLUED = re.compile(
    r"\w+code|(user|item|movie|film|book|song|product|customer|cust|client|member|order|store|shop|"
    r"account|session|device|site|app|ad|campaign|category|group|employee|patient|passenger|person|"
    r"student|player|team|game|seller|vendor|merchant|transaction|row|record|post|page|u)id"
)
_WORD_BREAK = re.compile(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def is_id_name(name: str) -> bool:
    """Whether whole numbers under this name label things, and do not measure them."""
    words = [word.lower() for word in _WORD_BREAK.split(name) if word]
    if not words:
        return False
    if words[-1].removesuffix("s") in _ID_WORDS:
        return True
    if _MEASURE_WORDS.intersection(words):
        return False
    is_numbering = len(words) > 1 and words[-1] in _NUMBERING_WORDS
    return is_numbering or "id" in words or bool(_GLUED.fullmatch(words[-1].removesuffix("s")))
