"""`python -m experiments.rivals`."""

from experiments.rivals.contest import experiment
from experiments.runner import main

if __name__ == "__main__":
    main("rivals", experiment)
