"""Experiment trackers stay offline, also where the script's arguments override their environment variables."""

from __future__ import annotations

import functools
import os
from typing import Any

from ddp_smoke.observer.inside.layer import FOLDER
from ddp_smoke.observer.inside.patching import after_import, wrap

MLFLOW_STORE = f"file://{FOLDER}/mlflow"
OFFLINE = {
    "WANDB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": MLFLOW_STORE,
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": f"{FOLDER}/tmp",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_OFFLINE": "1",
}
# For each module: a function, and the keywords that it gets whatever the script says.
FORCED: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "wandb": [("init", {"mode": "disabled"})],
    "comet_ml": [("start", {"online": False}), ("Experiment.__init__", {"disabled": True})],
    "neptune": [("Run.__init__", {"mode": "debug"})],
}


def force(functions: list[tuple[str, dict[str, Any]]], module: Any) -> None:
    os.environ.update(OFFLINE)
    for name, forced in functions:
        *parents, last = name.split(".")
        owner = functools.reduce(lambda each, part: getattr(each, part, None), parents, module)
        if owner is not None and hasattr(owner, last):
            wrap(owner, last)(functools.partial(call_with, forced))


def call_with(forced: dict[str, Any], old: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return old(*arguments, **keywords | forced)


def use_local_store(get_store: Any, registry: Any, store_uri: Any = None, *rest: Any, **keywords: Any) -> Any:
    return get_store(registry, MLFLOW_STORE, *rest, **keywords)


def install() -> None:
    os.environ.update(OFFLINE)
    for name, functions in FORCED.items():
        after_import(name, functools.partial(force, functions))
    after_import("wandb", lambda wandb: setattr(wandb, "login", lambda *_, **__: True))
    after_import("huggingface_hub.constants", lambda constants: setattr(constants, "HF_HUB_OFFLINE", True))
    after_import(
        "mlflow.tracking._tracking_service.registry",
        lambda module: wrap(module.TrackingStoreRegistry, "get_store")(use_local_store),
    )
    after_import(
        "mlflow.tracking._model_registry.registry",
        lambda module: wrap(module.ModelRegistryStoreRegistry, "get_store")(use_local_store),
    )
