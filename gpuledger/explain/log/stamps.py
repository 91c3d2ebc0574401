"""A log's time stamps, which seldom have a year or a time zone."""

import contextlib
import re
from datetime import datetime, timezone
from typing import NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_STAMP = re.compile(
    r"(?:(?:(?P<year>\d{4})-)?(?P<month>\d\d)-|(?P<name>[A-Z][a-z]{2}) *)(?P<day>\d\d?)[T ]?"
    r"(\d\d):(\d\d):(\d\d)(?:[.,]\d+)?(?P<zone>Z|[+-]\d\d:?\d\d)?"
)
_LEAP_YEAR = 2000


class Stamp(NamedTuple):
    """A time stamp as written. If `has_year` is false, the year in `reading` is a placeholder."""

    reading: datetime
    has_year: bool

    @property
    def has_zone(self) -> bool:
        return self.reading.tzinfo is not None

    def moments(self, now: float) -> set[float]:
        """Return the Unix times that this could mean, in local time or in a container's UTC."""
        if self.has_zone:
            return {self.reading.timestamp()}
        this_year = datetime.fromtimestamp(now).year
        years = [self.reading.year] if self.has_year else [this_year - 1, this_year]
        moments = set()
        for year in years:
            with contextlib.suppress(ValueError):  # 29 February
                reading = self.reading.replace(year=year)
                moments |= {reading.timestamp(), reading.replace(tzinfo=timezone.utc).timestamp()}
        return moments


def read_stamp(text: str) -> Stamp | None:
    """Parse an ISO, syslog or vLLM time stamp. Return None if it is not a real date."""
    match = _STAMP.fullmatch(text)
    if not match:
        return None
    try:
        year = int(match["year"] or _LEAP_YEAR)
        month = _MONTHS.index(match["name"]) + 1 if match["name"] else int(match["month"])
        day, hour, minute, second = map(int, match.group(4, 5, 6, 7))
        zone = datetime.strptime(match["zone"], "%z").tzinfo if match["zone"] else None
        reading = datetime(year, month, day, hour, minute, second, tzinfo=zone)
    except ValueError:
        return None
    return Stamp(reading, bool(match["year"])) if 1970 < year < 3000 else None
