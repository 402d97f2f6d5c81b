"""The machinery under train.py, one job a file. A module imports only from those before it in this list."""

READING_ORDER = [
    "errors",
    "task",
    "settings",
    "devices",
    "rendezvous",
    "watchdog",
    "world",
    "seeds",
    "schema",
    "packing",
    "data",
    "batches",
    "warmup",
    "agreement",
    "progress",
    "trainer",
    "evaluation",
    "checkpoints",
    "reporting",
    "run",
]
