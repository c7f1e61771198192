"""The journal's tables. A released migration never changes: add another."""

# Marks the point in a migration where `format_1.move_outward_calls` runs, since that needs Python.
MOVE_OUTWARD_CALLS = "-- move outward calls"
LABEL_EARLIER_RUNS = "-- label earlier runs"  # likewise for `run_labels.label_earlier_runs`
# The events that format 1 stored as a bare value, and the field that holds that value now.
BARE_EVENTS = {
    **dict.fromkeys(("note", "retry", "asked", "doing", "summary"), "text"),
    "system": "opening",
    "session": "id",
    "intent": "tool",
    "count": "items",
    "request": "name",
}

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            n INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            flow TEXT NOT NULL,
            status TEXT NOT NULL,
            test INTEGER NOT NULL,
            listed INTEGER NOT NULL,
            lineage TEXT NOT NULL,
            stop INTEGER NOT NULL DEFAULT 0,
            fence INTEGER NOT NULL DEFAULT 1,
            started_at REAL NOT NULL,
            ended_at REAL,
            cost REAL NOT NULL DEFAULT 0,
            unpriced INTEGER NOT NULL DEFAULT 0,
            input INTEGER NOT NULL DEFAULT 0,
            output INTEGER NOT NULL DEFAULT 0,
            cached INTEGER NOT NULL DEFAULT 0,
            ending TEXT
        )""",
        # Texts that many events share, such as a system prompt, and the run's own snapshot.
        """CREATE TABLE texts (
            run INTEGER NOT NULL,
            name TEXT NOT NULL,
            text TEXT NOT NULL,
            PRIMARY KEY (run, name)
        )""",
        """CREATE TABLE events (
            seq INTEGER PRIMARY KEY,
            run INTEGER NOT NULL,
            step TEXT NOT NULL,
            key TEXT NOT NULL,
            kind TEXT NOT NULL,
            at REAL NOT NULL,
            data TEXT NOT NULL
        )""",
        "CREATE INDEX events_by_step ON events (run, step)",
        "CREATE INDEX events_in_order ON events (run)",
        """CREATE TABLE steps (
            run INTEGER NOT NULL,
            key TEXT NOT NULL,
            position TEXT NOT NULL,
            fan_out TEXT,
            agent TEXT NOT NULL,
            status TEXT NOT NULL,
            record TEXT NOT NULL,
            state TEXT NOT NULL,
            PRIMARY KEY (run, key)
        )""",
        "CREATE INDEX steps_by_fan_out ON steps (run, fan_out, position) WHERE fan_out IS NOT NULL",
        "CREATE INDEX steps_by_agent ON steps (run, agent, position)",
        """CREATE TABLE gates (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            run INTEGER NOT NULL,
            id TEXT NOT NULL,
            basis TEXT NOT NULL,
            question TEXT NOT NULL,
            decision TEXT,
            UNIQUE (run, id)
        )""",
        "CREATE INDEX gates_by_basis ON gates (run, basis)",
        """CREATE TABLE messages (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            run INTEGER NOT NULL,
            id TEXT NOT NULL,
            message TEXT NOT NULL,
            audience TEXT,
            UNIQUE (run, id)
        )""",
        "CREATE INDEX messages_in_order ON messages (run, seq)",
        "CREATE TABLE tokens (name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, caller TEXT NOT NULL)",
        # A lineage is a run and its reruns, named after the first of them.
        """CREATE TABLE outward (
            lineage TEXT NOT NULL,
            place TEXT NOT NULL,
            id TEXT NOT NULL,
            call TEXT NOT NULL,
            result TEXT,
            PRIMARY KEY (lineage, place, id)
        )""",
        "CREATE INDEX runs_unfinished ON runs (flow) WHERE status IN ('running', 'parked', 'interrupted')",
        # For a schedule, `rule` is the cron line and `detail` the time zone. For an `after:` trigger, they
        # are the flow that it follows and the value of `on`.
        """CREATE TABLE triggers (
            flow TEXT NOT NULL,
            kind TEXT NOT NULL,
            rule TEXT NOT NULL,
            detail TEXT NOT NULL,
            due_at REAL,
            PRIMARY KEY (flow, kind)
        )""",
        "CREATE INDEX triggers_by_rule ON triggers (rule)",
        "CREATE INDEX triggers_by_time ON triggers (due_at)",
        # Ended runs that another flow follows with `after:`. A row stays until a server fires that trigger.
        """CREATE TABLE endings (
            seq INTEGER PRIMARY KEY,
            run INTEGER NOT NULL,
            follower TEXT NOT NULL,
            status TEXT NOT NULL,
            ending TEXT
        )""",
        """CREATE TRIGGER run_ended AFTER UPDATE OF status ON runs
        WHEN NEW.status IN ('completed', 'failed') AND NEW.status != OLD.status
            AND NEW.listed = 1 AND NEW.test = 0
        BEGIN
            INSERT INTO endings (run, follower, status, ending)
            SELECT NEW.n, flow, NEW.status, NEW.ending FROM triggers
            WHERE rule = NEW.flow AND kind = 'after' AND detail IN (NEW.status, 'any');
        END""",
        """CREATE TABLE fires (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            flow TEXT NOT NULL,
            kind TEXT NOT NULL,
            at REAL NOT NULL,
            outcome TEXT NOT NULL,
            reason TEXT,
            run_id TEXT,
            task TEXT,
            delivery TEXT,
            chain TEXT NOT NULL
        )""",
        "CREATE INDEX fires_queued ON fires (flow, seq) WHERE outcome = 'queued'",
        "CREATE INDEX fires_by_delivery ON fires (flow, delivery) WHERE delivery IS NOT NULL",
        "CREATE INDEX fires_by_run ON fires (run_id)",
        "CREATE TABLE volume (one INTEGER PRIMARY KEY, id TEXT NOT NULL, root TEXT NOT NULL)",
        """CREATE TABLE units (
            run INTEGER NOT NULL,
            id TEXT NOT NULL,
            fence INTEGER NOT NULL DEFAULT 0,
            work TEXT NOT NULL,
            result TEXT,
            PRIMARY KEY (run, id)
        )""",
        """CREATE TABLE budgets (
            run INTEGER NOT NULL,
            name TEXT NOT NULL,
            spent REAL NOT NULL,
            dearest REAL,
            PRIMARY KEY (run, name)
        )""",
        """CREATE TABLE holds (
            run INTEGER NOT NULL,
            name TEXT NOT NULL,
            unit TEXT NOT NULL,
            calls INTEGER NOT NULL,
            PRIMARY KEY (run, name, unit)
        )""",
    ),
    (
        # `request` is the digest by which a rerun finds a result. In a reused result, `original` is the event
        # that it was copied from.
        "ALTER TABLE events ADD COLUMN request TEXT",
        "ALTER TABLE events ADD COLUMN original INTEGER",
        "CREATE INDEX events_by_request ON events (request) WHERE request IS NOT NULL",
        "UPDATE events SET data = '{\"' || CASE kind "
        + " ".join(f"WHEN '{kind}' THEN '{field}'" for kind, field in BARE_EVENTS.items())
        + f" END || '\":' || data || '}}' WHERE kind IN {tuple(BARE_EVENTS)}",
        "UPDATE events SET data = '{}' WHERE kind IN ('mark', 'settled')",
        """UPDATE events SET data = '{"cause":"work","reason":' || data || '}'
        WHERE kind = 'failed' AND substr(data, 1, 1) = '"' """,
        "DELETE FROM events WHERE kind = 'left'",
        "CREATE INDEX runs_by_lineage ON runs (lineage)",
        """CREATE TABLE sends (
            lineage TEXT NOT NULL,
            item TEXT NOT NULL,
            tool TEXT NOT NULL,
            number INTEGER NOT NULL,
            send TEXT NOT NULL,
            result TEXT,
            PRIMARY KEY (lineage, item, tool, number)
        )""",
        """CREATE TABLE items (
            lineage TEXT NOT NULL,
            parent TEXT NOT NULL,
            depth INTEGER NOT NULL,
            id TEXT NOT NULL,
            source TEXT NOT NULL,
            step TEXT NOT NULL,
            fields TEXT NOT NULL,
            retired INTEGER NOT NULL,
            PRIMARY KEY (lineage, parent, id, source, step)
        )""",
        # The content of steps' attached files, as sent to models, and which runs use each file.
        "CREATE TABLE files (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        "CREATE TABLE file_uses (run INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (run, digest))",
        MOVE_OUTWARD_CALLS,
        "DROP TABLE outward",
        "DROP INDEX gates_by_basis",
        "ALTER TABLE gates DROP COLUMN basis",
        "ALTER TABLE budgets DROP COLUMN dearest",
        "ALTER TABLE holds ADD COLUMN dollars REAL NOT NULL DEFAULT 0",
    ),
    (
        # The items that a flow's `each: new` steps have taken, and the rows that `save:` wrote for them.
        """CREATE TABLE seen (
            flow TEXT NOT NULL,
            name TEXT NOT NULL,
            item TEXT NOT NULL,
            PRIMARY KEY (flow, name)
        )""",
        """CREATE TABLE saved_rows (
            flow TEXT NOT NULL,
            name TEXT NOT NULL,
            path TEXT NOT NULL,
            cells TEXT NOT NULL,
            at REAL NOT NULL,
            PRIMARY KEY (flow, name, path)
        )""",
        # The columns that the list of runs shows and searches. run_labels.py computes their values.
        *(
            f"ALTER TABLE runs ADD COLUMN {name} TEXT NOT NULL DEFAULT ''"
            for name in ("origin", "subject", "words")
        ),
        LABEL_EARLIER_RUNS,
        "CREATE INDEX runs_listed ON runs "
        "(listed, n, flow, origin, status, started_at, cost, unpriced, words)",
        "CREATE INDEX fires_by_flow ON fires (flow, seq)",
        "ALTER TABLE fires ADD COLUMN follows TEXT",
        # `run` is NULL if the notification is about a trigger that could not start a run.
        """CREATE TABLE notifications (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            run INTEGER,
            subject TEXT NOT NULL,
            serial INTEGER NOT NULL,
            at REAL NOT NULL,
            claimed INTEGER NOT NULL,
            notification TEXT NOT NULL
        )""",
        "CREATE INDEX notifications_by_subject ON notifications (subject)",
        "CREATE INDEX notifications_by_run ON notifications (run)",
        "CREATE INDEX notifications_unclaimed ON notifications (at) WHERE claimed = 0",
    ),
)

TABLES_OF_A_RUN = (
    "endings", "texts", "events", "steps", "gates", "messages", "units", "budgets", "holds", "file_uses",
    "notifications",
)  # fmt: skip
TABLES_OF_A_LINEAGE = ("sends", "items")
