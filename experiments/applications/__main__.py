"""`python -m experiments.applications`."""

from typing import Any

from experiments.applications import drift, ranking, spam, transfer
from experiments.runner import Run, main


def experiment(run: Run) -> dict[str, Any]:
    """On simulated data: a personalised spam filter, ranking across countries, drifting tasks and a new task."""
    parts = {"spam": spam, "ranking": ranking, "drift": drift, "transfer": transfer}
    return {"data": "simulated", **{name: part.experiment(run) for name, part in parts.items()}}


if __name__ == "__main__":
    main("applications", experiment)
