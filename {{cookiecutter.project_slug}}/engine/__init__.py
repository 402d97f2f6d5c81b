"""The library under train.py. A module imports only from those before it in this list, and never from train.py."""

READING_ORDER = [
    # What everything else uses.
    "base/errors",
    "base/private",
    "base/seeds",
    "base/indices",
    "base/walk",
    # The task and the settings.
    "settings/task",
    "settings/values",
    "settings/sources",
    "settings/reading",
    # From a launcher's variables to a process group that cannot hang in silence.
    "launch/place",
    "launch/devices",
    "launch/processes",
    "launch/watchdog",
    "launch/rendezvous",
    "launch/messages",
    "launch/world",
    # Batches of PyG graphs. The rest of the library sees only the seam.
    "graphs/private",
    "graphs/schema",
    "graphs/columns",
    "graphs/packing",
    "graphs/seam",
    # From the task's splits to each rank's micro-batches.
    "batches/splits",
    "batches/loading",
    "batches/cutting",
    "batches/sampler",
    "batches/fetching",
    "batches/fingerprints",
    "batches/streams",
    "batches/loaders",
    # The model and its optimizers.
    "model/buffers",
    "model/modes",
    "model/lazy",
    "model/weights",
    "model/sync_batchnorm",
    "model/optimizers",
    # From a step's outputs to scores.
    "scoring/outputs",
    "scoring/evaluation",
    # A run: its progress, folder and log, saving and resuming.
    "run/progress",
    "run/checkpoints",
    "run/folder",
    "run/logbook",
    "run/reporting",
    "run/agreement",
    "run/state",
    "run/resuming",
    "run/guards",
    "run/saving",
    "run/run",
    "run/starting",
    # One process's gradient from many.
    "gradients/objective",
    "gradients/batch_loss",
    "gradients/exact",
    "gradients/stepwise",
    "gradients/tally",
]
