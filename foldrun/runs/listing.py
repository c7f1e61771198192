"""A page of runs for a query, as the console and the JSON API both ask for it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import get_args
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import asdict

from foldrun.diagnostics import UserError
from foldrun.journal.records import RunStatus, RunSummary
from foldrun.journal.run_search import FoundRun, RunFilter, RunSearch, flows_and_origins
from foldrun.journal.store import Journal, NoSuchRun
from foldrun.runs.read import summary
from foldrun.runs.request import SERVER_ORIGIN
from foldrun.workspace.names import fold

STATUSES: tuple[str, ...] = get_args(RunStatus)
FILTERS = {
    "q": "Words that are all in a run's id, its flow's name, or the start of its inputs and task",
    "flow": "A flow's name",
    "status": f"One of {', '.join(STATUSES)}",
    "by": "Who started it: a token's name, `command line`, `schedule`, `webhook` or `after`",
    "since": "The first day, such as 2027-01-31, or an ISO 8601 time",
    "until": "The last day, or the time before which it started",
    "zone": "The time zone of `since` and `until`, if they name none; UTC by default",
}
LONGEST_SEARCH = 200


class BadQuery(UserError):
    pass


class ListedRun(RunSummary, kw_only=True):
    started_by: str
    subject: str  # the start of the inputs that it was given, and of its task


class RunPage(Struct):
    runs: list[ListedRun]  # newest first
    newer: int | None  # the number to give as `after` for the page before this one, if there is one
    older: int | None


class RunListing:
    """Holds only the flows for which `may_read` is true, or every flow if it is None."""

    def __init__(
        self, journal: Journal, query: Mapping[str, str], may_read: Callable[[str], bool] | None = None
    ) -> None:
        self._journal, self._may_read = journal, may_read
        self.search = RunSearch(journal, self._filter(query))

    @property
    def flows(self) -> list[str]:
        return sorted({flow for flow, _ in self._readable}, key=str.casefold)

    @property
    def starters(self) -> list[str]:
        return sorted({_starter(origin) for _, origin in self._readable if origin}, key=str.casefold)

    def runs(self, limit: int, before: int | None = None, after: int | None = None) -> list[ListedRun]:
        found = self.search.older(before, limit) if after is None else self.search.newer(after, limit)
        return self._listed(found)

    def page(self, size: int, before: int | None = None, after: int | None = None) -> RunPage:
        """Going past either end gives the first page, which is always full."""
        search = self.search
        if after is not None and len(found := search.newer(after, size + 1)) > size:
            found = found[1:]
            has_older = search.older(found[-1].number, 1)
            return RunPage(self._listed(found), found[0].number, found[-1].number if has_older else None)
        if not (found := search.older(before, size + 1)) and before is not None:
            return self.page(size)
        newer = found[0].number if before is not None and search.newer(found[0].number, 1) else None
        older = found[size - 1].number if len(found) > size else None
        return RunPage(self._listed(found[:size]), newer, older)

    @cached_property
    def _readable(self) -> list[tuple[str, str]]:
        pairs = flows_and_origins(self._journal)
        return [pair for pair in pairs if self._may_read is None or self._may_read(pair[0])]

    def _filter(self, query: Mapping[str, str]) -> RunFilter:
        words, flow, status, by, since, until, zone = (query.get(name, "").strip() for name in FILTERS)
        if status and status not in STATUSES:
            raise BadQuery(f"status is one of {', '.join(STATUSES)}")
        if len(words) > LONGEST_SEARCH:
            raise BadQuery(f"a search may have {LONGEST_SEARCH} characters")
        flows = None
        if flow or self._may_read:
            flows = [name for name in self.flows if not flow or fold(name) == fold(flow)]
        return RunFilter(
            flows=flows,
            origins=[by, SERVER_ORIGIN + by] if by else None,
            status=status or None,
            since=_moment("since", since, zone) if since else None,
            until=_moment("until", until, zone) if until else None,
            words=words.split(),
        )

    def _listed(self, found: list[FoundRun]) -> list[ListedRun]:
        runs = []
        for each in found:
            with suppress(NoSuchRun):  # it was pruned just now
                run = asdict(summary(self._journal, each.id))
                runs.append(ListedRun(**run, started_by=_starter(each.origin), subject=each.subject))
        return runs


def _starter(origin: str) -> str:
    return origin.removeprefix(SERVER_ORIGIN)


def _moment(name: str, text: str, zone: str) -> float:
    """A day given as `until` is included, so it stands for the start of the next."""
    try:
        place = ZoneInfo(zone or "UTC")
    except (KeyError, ValueError, OSError):
        raise BadQuery(f"no time zone is named {zone!r}") from None
    with suppress(ValueError, OverflowError):
        day = date.fromisoformat(text) + timedelta(days=1 if name == "until" else 0)
        return datetime.combine(day, time(), place).timestamp()
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or place).timestamp()
    except (ValueError, OverflowError):
        raise BadQuery(f"{name} is a day such as 2027-01-31, or a time such as 2027-01-31T09:30Z") from None
