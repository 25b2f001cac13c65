"""The two parts of a hurdle model are independent, so each can have a core."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from kronfit.linalg.cores import Outcome, in_parallel, workers_for
from kronfit.progress import progress
from kronfit.spacetime.estimation.model import Model

#: The predicted seconds of one evaluation, from which a part makes better use of all the cores by
#: itself, and would keep an interrupt waiting.
LONG = 0.3


def by_part(task: Callable[[int], Outcome], models: Sequence[Model]) -> list[Outcome]:
    """`task` of each model's position."""
    workers = min(workers_for(model.solver.order * (model.cost.seconds < LONG)) for model in models)

    def run(k: int) -> Outcome:
        with progress("") if k and workers > 1 else nullcontext():  # one line shows, not two
            return task(k)

    return in_parallel(run, range(len(models)), workers)
