"""An independent statement of what is due, in plain Python. It shares nothing with the SQL."""

import calendar
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from uuid import UUID
from zoneinfo import ZoneInfo

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
MICROSECOND = timedelta(microseconds=1)
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class Period:
    months: int = 0
    days: int = 0
    micros: int = 0

    def __str__(self):
        seconds, micros = divmod(self.micros, 10**6)  # PostgreSQL 14 reads 32 bits a field
        return f"{self.months} months {self.days} days {seconds} seconds {micros} microseconds"

    def after(self, moment):
        year, month = divmod(moment.year * 12 + moment.month - 1 + self.months, 12)
        day = min(moment.day, calendar.monthrange(year, month + 1)[1])
        return moment.replace(year, month + 1, day) + timedelta(self.days, 0, self.micros)


def later_reading(clock, zone):
    """A local time as an instant: the later one, where there are two readings."""
    zoned = [clock.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1)]
    return max(moment.astimezone(timezone.utc) for moment in zoned)


@dataclass(frozen=True)
class Kind:
    """A way of writing deadlines in a column."""

    column: str
    zone: str | None = None
    unit: str | None = None

    def write(self, moment):
        """A value near that instant. A local one has its digits, so it can be in a gap."""
        if self.unit:
            return (moment - EPOCH) // MICROSECOND * PER_SECOND[self.unit] // 10**6
        if self.column == "uuid":
            millis = (moment - EPOCH) // MICROSECOND // 1000
            return UUID(f"{millis:012x}{4 if millis % 7 == 0 else 7}0008000{0:012}")
        clock = moment.replace(tzinfo=None)
        return {"timestamp": clock, "date": clock.date(), "text": clock.isoformat()}.get(
            self.column, moment
        )

    def read(self, stored):
        """The instant that a value names, or None for never."""
        if stored is None or (self.unit and stored <= 0):
            return None
        if self.unit:
            return EPOCH + -(-stored * 10**6 // PER_SECOND[self.unit]) * MICROSECOND
        if isinstance(stored, UUID):
            return EPOCH + (stored.int >> 80) * 1000 * MICROSECOND if stored.version == 7 else None
        if isinstance(stored, str):
            stored = datetime.fromisoformat(stored)
        elif type(stored) is date:
            stored = datetime(stored.year, stored.month, stored.day)
        return stored if stored.tzinfo else later_reading(stored, self.zone)
