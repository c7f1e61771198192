"""The journal's tables. A released migration never changes: add another."""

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
        # A lineage is a run and its reruns, named after the first of them.
        """CREATE TABLE outward (
            lineage TEXT NOT NULL,
            place TEXT NOT NULL,
            id TEXT NOT NULL,
            call TEXT NOT NULL,
            result TEXT,
            PRIMARY KEY (lineage, place, id)
        )""",
    ),
)

TABLES_OF_A_RUN = ("texts", "events", "steps", "gates", "messages")
