"""The command `prune`."""

from itertools import filterfalse

from ..._commit.calls import JobGenerator
from ..._inbox.admin_interface import AdminInterface
from ..._inbox.engine import YEAR_2001_US
from ..._inbox.jobs import SpoolBarrier
from ..._inbox.pruner import PruneRule
from ..._spool.names import compute_event_key, parse_event_key
from ..._storage.closed_index import get_time_us
from ..read_only_store import ReadOnlyStore
from .command import Command, OnProgress, Response


class PruneCommand(Command):
    """Deletes the closed entries that are at least `age_us` old."""

    def execute(
        self, inbox: AdminInterface, on_progress: OnProgress, barrier: SpoolBarrier
    ) -> JobGenerator[Response]:
        def report_count(deleted_count: int) -> None:
            on_progress(f"deleted {deleted_count:,} entries")

        return {"pruned": (yield from inbox.prune(barrier, self.request.age_us, report_count))}

    def preview(self, store: ReadOnlyStore, now_us: int) -> Response:
        # In `execute`, ingestion resets `updated_us` of each entry that has a readable spooled file, and
        # `PruneRule` retains each entry that has an unreadable spooled file.
        readable_keys = set(map(compute_event_key, store.simulate_ingestion(now_us)))
        unreadable_keys = {parse_event_key(problem.file) for problem in store.problems} - {None}
        rule = PruneRule(now_us - self.request.age_us, readable_keys | unreadable_keys)
        rows = filterfalse(rule.must_retain_row, rule.iter_old_rows(store.index.closed))
        # Opening the inbox resets a timestamp below `YEAR_2001_US` to the current time, which gives age 0.
        return {"pruned": sum(get_time_us(row) >= YEAR_2001_US or not self.request.age_us for row in rows)}
