"""Sharding of per-file work among the ranks of a job."""

from collections.abc import Callable, Sequence

from pointprime.distributed import all_gather_object, get_rank, get_world_size
from pointprime.file_errors import capture_file_error, split_outcomes
from pointprime.progress import track_progress


def map_files_across_ranks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> tuple[list[Result], list[str]]:
    """Apply `function` to each file on one rank, and report progress under `description`.

    Every rank gets the results of the good files in order, and the error messages of the bad ones.
    """
    rank_count = get_world_size()
    local_items = items[get_rank() :: rank_count]
    tracked = track_progress(local_items, description, len(local_items))
    by_rank = all_gather_object([capture_file_error(function, item) for item in tracked])
    return split_outcomes(
        by_rank[index % rank_count][index // rank_count] for index in range(len(items))
    )
