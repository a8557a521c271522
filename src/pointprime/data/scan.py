"""A file's measured points in metres, with z up, whatever its own conventions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import FIXED_COLUMN_COUNT, Cloud
from pointprime.data.codes import check_class_codes
from pointprime.data.frames import Frame, build_frame, resolve_conventions
from pointprime.data.no_data import find_measured
from pointprime.data.radiometry import infer_colour_range, infer_intensity_factor
from pointprime.data.sources import map_codes
from pointprime.io.boxes import get_box_path
from pointprime.io.field_names import find_field
from pointprime.io.pointfile import COLOURS, Chunk, PointFile
from pointprime.settings import ReadOptions

ASPRS_NOISE_CODES = (7, 18)
FRAME_SAMPLE_SIZE = 8000
RETURN_FIELDS = ("return_number", "number_of_returns")
NOT_LAST_RETURN = "not_last_return"  # derived from those two, or zero in a file that lacks them


def read_valid_chunks(
    file: PointFile, fields: Sequence[str], noise_codes: Sequence[int] = ()
) -> Iterator[tuple[Chunk, ndarray]]:
    """Yield each chunk, and a mask of its points that are not no-data, withheld or noise."""
    has_noise = bool(noise_codes) and file.label_scheme == "asprs"
    requested = dict.fromkeys([*fields, "classification"] if has_noise else fields)
    for chunk in file.read_chunks(list(requested)):
        is_valid = find_measured(chunk.xyz)
        if chunk.excluded is not None:
            is_valid &= ~chunk.excluded
        for code in noise_codes if has_noise else ():
            is_valid &= chunk.fields["classification"] != code
        yield chunk, is_valid


class Scan:
    """A point file, and how to interpret it.

    `options` are those of this call, and `defaults` those that a model was trained with. Both
    count only for what the file does not state. `unlabelled_code` is the setting of that name.
    """

    def __init__(
        self,
        file: PointFile,
        options: ReadOptions | None = None,
        defaults: ReadOptions | None = None,
        unlabelled_code: int = 0,
    ) -> None:
        options = options or ReadOptions()
        defaults = defaults or ReadOptions()
        self.options = options
        self.path = file.path
        self.file = file
        self.unlabelled_code = unlabelled_code
        self.conventions = resolve_conventions(self.file, options, defaults)
        choices = (options.noise_codes, defaults.noise_codes, ASPRS_NOISE_CODES)
        self.noise_codes = next(codes for codes in choices if codes is not None)
        self.code_map: dict[int, int] | None = None  # from raw codes. Any other is no label.
        self._frame: Frame | None = None

    @property
    def sidecar_paths(self) -> list[Path]:
        """Its label file and its box file, where they exist."""
        candidates = (self.file.label_path, get_box_path(self.path))
        return [path for path in candidates if path and path.exists()]

    def list_label_files(self) -> list[Path]:
        """Return the files beside this one that hold its labels, other than a box file."""
        label_paths = [self.file.label_path] if self.file.label_path else []
        return [*label_paths, *filter(Path.exists, self.file.list_auxiliary_label_paths())]

    @property
    def has_instances(self) -> bool:
        """Whether it has instance ids and class codes, to which boxes can be fitted."""
        return all(find_field(name, self.file.fields) for name in ("instance", "classification"))

    @property
    def frame(self) -> Frame:
        """The transform to metres. It depends on where the points are, so it may read some."""
        if self._frame is None:
            next(self.read_clouds(), None)
        return self._frame or build_frame(self.file, self.conventions, np.empty((0, 3)))

    def find_field(self, name: str, purpose: str) -> str:
        """Return the file's name for a required field. `purpose` is a clause for the error."""
        if found := find_field(name, self.file.fields):
            return found
        raise self.file.make_missing_field_error(name, purpose)

    def find_fields(self, inputs: Sequence[str], label_field: str | None) -> list[str]:
        """Return the file's names for the fields `inputs`, and then for any `label_field`."""
        purpose = "which the model takes as an input"
        names = [
            name if name == NOT_LAST_RETURN else self.find_field(name, purpose) for name in inputs
        ]
        hint = "so no labels; --label-field names another, and --label-file a separate file"
        if self.file.label_scheme not in (None, "asprs"):
            hint = "as its file of labels is missing"
        return [*names, self.find_field(label_field, hint)] if label_field else names

    def _find_return_fields(self) -> list[str]:
        """Return the file's names for both `RETURN_FIELDS`, or nothing if it lacks either."""
        names = [found for name in RETURN_FIELDS if (found := find_field(name, self.file.fields))]
        return names if len(names) == len(RETURN_FIELDS) else []

    def read_clouds(
        self, inputs: Sequence[str] = (), label_field: str | None = None, intensity_level: float = 0
    ) -> Iterator[Cloud]:
        """Yield the chunks of `read_raw_clouds` in metres, with z up."""
        for cloud in self.read_raw_clouds(inputs, label_field, intensity_level):
            if self._frame is None:
                sample = cloud.xyz[:: 1 + len(cloud) // FRAME_SAMPLE_SIZE]
                self._frame = build_frame(self.file, self.conventions, sample)
            self._frame.transform_points(cloud.xyz)
            yield cloud

    def read_labels(self, label_field: str) -> Iterator[tuple[ndarray, ndarray]]:
        """Yield every point's stored coordinates and its code, which is NaN if it is not valid."""
        (name,) = self.find_fields((), label_field)
        for chunk, is_valid in read_valid_chunks(self.file, [name], self.noise_codes):
            codes = np.where(is_valid, chunk.fields[name].astype(np.float64), np.nan)
            yield chunk.xyz, self._interpret_codes(codes, name, chunk)

    def _interpret_codes(self, codes: ndarray, field: str, chunk: Chunk) -> ndarray:
        """Check `codes`, which are from the field `field` of `chunk`, and apply `code_map`."""
        if chunk.fields[field].dtype.kind == "f":
            check_class_codes(self.file, field, codes)
        return codes if self.code_map is None else map_codes(codes, self.code_map)

    def read_raw_clouds(
        self, inputs: Sequence[str] = (), label_field: str | None = None, intensity_level: float = 0
    ) -> Iterator[Cloud]:
        """Yield the valid points in stored coordinates, with the fields `inputs` and any codes.

        Without `label_field`, a cloud has point indices instead of codes.
        Colours are scaled to between 0 and 1. Intensity is put on the scale of a reference whose
        root mean square is `intensity_level`, or left as it is if that is zero.
        """
        names = self.find_fields(inputs, label_field)
        colour_columns = [index for index, name in enumerate(inputs) if name in COLOURS]
        colour_range = None
        intensity_factor = None
        start = 0
        stored_names = [name for name in names if name != NOT_LAST_RETURN]
        return_names = self._find_return_fields() if NOT_LAST_RETURN in inputs else []
        chunks = read_valid_chunks(self.file, stored_names + return_names, self.noise_codes)
        for chunk, is_valid in chunks:
            rows = np.empty((len(is_valid), FIXED_COLUMN_COUNT + len(inputs)))
            cloud = Cloud(rows, has_codes=bool(label_field))
            cloud.xyz[:] = chunk.xyz
            rows[:, 3] = chunk.fields[names[-1]] if label_field else start + np.arange(len(rows))
            start += len(cloud)
            for column, name in zip(cloud.values.T, names):
                if name != NOT_LAST_RETURN:
                    column[:] = np.nan_to_num(chunk.fields[name], posinf=0, neginf=0)
                elif return_names:
                    number, count = (chunk.fields[return_name] for return_name in return_names)
                    column[:] = (number > 0) & (number < count)
                else:
                    column[:] = 0
            if not is_valid.all():
                cloud = cloud.take(is_valid)
            if not len(cloud):
                continue
            if label_field:
                cloud.codes[:] = self._interpret_codes(cloud.codes, names[-1], chunk)
            if colour_columns:
                colours = cloud.values[:, colour_columns]
                colour_range = colour_range or infer_colour_range(colours)
                cloud.values[:, colour_columns] = (colours / (colour_range or 1)).clip(0, 1)
            if intensity_level:
                intensity = cloud.values[:, inputs.index("intensity")]
                intensity_factor = intensity_factor or infer_intensity_factor(
                    intensity, intensity_level
                )
                intensity *= intensity_factor or 1
            yield cloud
