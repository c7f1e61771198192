"""A model's prices, which may depend on the prompt's size, the date and the hour."""

from datetime import UTC, date, datetime, time

from msgspec import Struct

from foldrun.catalog.settings import Price
from foldrun.messages import Usage

CACHE_WRITE_PREMIUM = 1.25  # what the providers that report cache writes charge for them


class Rate(Struct, frozen=True):
    above: dict[int, Price]  # by prompt size, from 0; a longer prompt pays that price for every token
    since: date | None = None
    hours: tuple[time, time] | None = None  # UTC

    def applies(self, now: datetime) -> bool:
        if self.hours:
            start, end = self.hours
            return start <= now.time() < end if start <= end else not end <= now.time() < start
        return self.since is None or self.since <= now.date()


class Tariff(Struct, frozen=True):
    rates: tuple[Rate, ...]  # the last that applies wins

    def price(self, prompt_tokens: int = 0, now: datetime | None = None) -> Price:
        rate = self.rates[0]
        for later in self.rates[1:]:
            if later.applies(now or datetime.now(UTC)):
                rate = later
        return rate.above[max((size for size in rate.above if size < prompt_tokens), default=0)]

    def cost(self, usage: Usage) -> float:
        price = self.price(usage.input)
        read = price.input if price.cache_read is None else price.cache_read
        write = price.input * CACHE_WRITE_PREMIUM if price.cache_write is None else price.cache_write
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        prompt = fresh * price.input + usage.cache_read * read + usage.cache_write * write
        return (prompt + usage.output * price.output) / 1e6
