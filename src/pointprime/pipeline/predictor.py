"""A model on a device, applied to files tile by tile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.scan import ASPRS_NOISE_CODES, Scan
from pointprime.data.survey import Survey
from pointprime.data.tiles import Tile, iterate_tiles, split_tile
from pointprime.datasets.classes import Classes
from pointprime.datasets.opening import open_scan
from pointprime.errors import raise_file_errors
from pointprime.pipeline.spec import ModelBase
from pointprime.settings import InferenceOptions, ReadOptions
from pointprime.sharding import map_files_across_ranks
from pointprime.training.device import choose_device


class Metrics(Protocol):
    """Counts that can be accumulated over files."""

    def add_counts(self, other: Self) -> None:
        """Add the counts of `other` to these."""


def aggregate_metrics[Total: Metrics](
    total: Total, measure_scan: Callable[[Scan], Total], scans: Sequence[Scan]
) -> Total:
    """Add the metrics of every scan to `total`, and return it. The ranks share the files."""
    parts, errors = map_files_across_ranks(measure_scan, scans, "Scoring")
    raise_file_errors(errors)
    for part in parts:
        total.add_counts(part)
    return total


class Predictor:
    """Moves `model` to `device`, and runs it on the tiles of files.

    Files that do not fit in memory spill into `spill_directory`, or else the temporary directory.
    """

    def __init__(
        self,
        model: ModelBase,
        device: str,
        options: InferenceOptions | None = None,
        spill_directory: Path | None = None,
    ) -> None:
        self.model = model
        self.options = options or InferenceOptions()
        self.config = model.spec.preparation
        self.device = choose_device(device)
        self.network: Any = model.network.to(self.device).eval()
        self.survey = Survey([], self.config)
        self._spill_directory = spill_directory

    def join_scans(self, scans: Sequence[Scan]) -> None:
        """From now on, predict each of `scans` with a margin from the adjacent ones."""
        self.survey = Survey(scans, self.config)

    @property
    def classes(self) -> Classes:
        """The classes of a model that has them."""
        assert self.model.spec.classes
        return self.model.spec.classes

    @property
    def label_field(self) -> str:
        """The field from which class codes are read, and to which they are written."""
        classes = self.model.spec.classes
        return self.options.label_field or (classes.field if classes else "classification")

    @property
    def default_read_options(self) -> ReadOptions:
        """Those of the training data. A code that the model predicts is not noise."""
        defaults = self.config.read_options
        classes = self.model.spec.classes
        if defaults.noise_codes is None and classes and not classes.has_noise_outputs:
            noise_codes = tuple(code for code in ASPRS_NOISE_CODES if code not in classes.codes)
            return defaults.model_copy(update={"noise_codes": noise_codes})
        return defaults

    def open_scan(self, path: Path) -> Scan:
        """Open a file with this call's read options, and the model's as their defaults."""
        return open_scan(path, self.options.read_options, self.default_read_options)

    @torch.no_grad()
    def compute_features(self, batch: Batch) -> ndarray:
        """Return the backbone's (points, width) features."""
        return self.model.backbone(batch).point_features.cpu().numpy()

    def map_tiles[Result](
        self,
        function: Callable[[Batch], Result],
        scan: Scan,
        label_field: str | None = None,
        covers_all_points: bool = True,
    ) -> Iterator[tuple[Tile, Result]]:
        """Yield each tile of `scan`, with the result of `function` on its batch.

        Gradients are off. A tile that does not fit in a GPU's memory is split. `iterate_tiles`
        documents the other parameters.
        """
        tiles = iterate_tiles(
            scan,
            self.config,
            label_field,
            self._spill_directory,
            self.options.tile_points,
            covers_all_points,
            self.survey,
        )
        for tile in tiles:
            yield from self._apply_within_memory(function, tile, scan)

    def _apply_within_memory[Result](
        self, function: Callable[[Batch], Result], tile: Tile, scan: Scan
    ) -> Iterator[tuple[Tile, Result]]:
        with suppress(torch.OutOfMemoryError):  # leaving the block frees the traceback's tensors
            with torch.no_grad():
                result = function(tile.batch.to(self.device))
            yield tile, result
            return
        halves = split_tile(tile, self.config.sampler)
        if not halves:
            raise scan.file.make_error(
                f"out of memory on {self.device} for a tile of {len(tile.cloud):,} points, which "
                "cannot be split further. Use --device cpu."
            )
        for half in halves:
            yield from self._apply_within_memory(function, half, scan)
