from ddp_smoke.observer.events import Run
from ddp_smoke.observer.findings import Finding


def check(run: Run) -> list[Finding]:
    return []
