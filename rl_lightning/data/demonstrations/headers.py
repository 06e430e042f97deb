"""What the name of a table's column says of it, whether it is spelt `start_date`, `StartDate` or `Start date (UTC)`."""

import re
from collections.abc import Iterable

_UNIT = re.compile(r"\(.*?\)|\[.*?\]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]+")
# A `cycle_time` or a `residence_time` is a measurement.
_EVENT = r"(start|end|stop|event|chart|store|admit|admission|disch|discharge|birth|log|record|sample|local|utc)"
_MOMENT = re.compile(
    rf"(.* )?(date|datetime|time ?stamp|utc)( .*)?|{_EVENT} ?(date|time)|time( [mun]?s| sec| min| h)?|.*ed at|ts|dob"
)
_THING = r"(patient|subject|batch|lot|serial|row)"
_ID = re.compile(
    rf"(.* )?(id|uuid|mrn)|{_THING}|({_THING}|run|case|order|record|sample|machine|(icu)?stay) ?(id|no|nr|num|number)"
)
# The first three are what pandas calls its index.
_INDEX = re.compile(r"|unnamed \d+|index level \d+|seed")
_SUMMED = r"(ep|episode|episodic|discounted|total|sum|running|final|cum[a-z]*)"
# A `return_temp` is a measurement.
_HINDSIGHT = re.compile(
    r"(.* )?(rewards?|outcome|died|death|deceased|mortality|survived|survival)( .*)?|next .*|.* next"
    rf"|({_SUMMED} )?returns?( to go)?|rtg|ep(isode)? len(gth)?|length of stay|advantages?|log ?p(robs?)?|propensity"
)


def _words(name: str) -> str:
    return " ".join(_WORD.findall(_UNIT.sub("", name) or name)).lower()


def is_moment(name: str) -> bool:
    return bool(_MOMENT.fullmatch(_words(name)))


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(_words(name)))


def is_no_measurement(name: str, rewards: Iterable[str]) -> bool:
    """A date, an id, or what is known only after the action, such as a sum of the columns `rewards`."""
    sums = [re.compile(rf"{_SUMMED} {each}|{each} {_SUMMED}") for each in map(_words, rewards)]
    return any(pattern.fullmatch(_words(name)) for pattern in (_MOMENT, _ID, _INDEX, _HINDSIGHT, *sums))
