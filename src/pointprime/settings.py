"""Every setting of a run. `None` means that it is derived from the data."""

import difflib
import re
import reprlib
import tomllib
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from pointprime.errors import PointprimeError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(gt=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
PositiveProportion = Annotated[float, Field(gt=0, le=1)]
ProportionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=1 << 63)]
# The bounds below are far beyond any useful value. They turn a typing error into a quick refusal,
# where it would otherwise overflow a grid index or exhaust the memory.
VoxelSize = Annotated[float, Field(ge=1e-4, le=1000)]  # metres
Radius = Annotated[float, Field(ge=1e-3, le=1000)]  # metres
Length = Annotated[float, Field(ge=1e-4, le=10_000)]  # metres
Temperature = Annotated[float, Field(ge=1e-3, le=100)]
CropCount = Annotated[int, Field(gt=0, le=16_384)]
PointCount = Annotated[int, Field(gt=0, le=10_000_000)]
MatrixSide = Annotated[int, Field(gt=0, le=65_536)]
Duration = Annotated[float, Field(gt=0, le=1_000_000)]  # epochs or minutes
ClassCode = Annotated[int, Field(ge=-(2**53), le=2**53)]  # float64 holds these exactly
Widths = Annotated[
    tuple[Annotated[int, Field(gt=0, le=1024)], ...], Field(min_length=2, max_length=7)
]
MAX_SEED_COUNT = 1000
LengthUnits = Literal["m", "km", "cm", "mm", "ft", "us-ft", "in"]
Units = Literal[LengthUnits, "degrees"]
Axis = Literal["x", "y", "z", "-x", "-y", "-z"]
Input = Literal[
    "height", "offset", "floor", "intensity", "colour", "returns", "not_last_return", "ground"
]
BackboneName = Literal["unet", "pointnet2"]
OptimiserName = Literal["muon", "adamw", "adam", "sgd"]
Precision = Literal["auto", "float32"]
ROOM_RADIUS = 0.2  # metres: of the smallest balls in PointNet++, as VoteNet has them
DURATION_SETTINGS = ("steps", "epochs", "minutes")
RESULT_NEUTRAL_SETTINGS = ("checkpoint_seconds", "tensorboard", "workers")  # these change no result
_UNION_MEMBER = re.compile(r"^constrained-|^bool$|\[")


class StrictModel(BaseModel):
    """An immutable set of validated values, which refuses unknown names."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                hint = f"Use {', '.join(cls.model_fields)}."
                if matches := difflib.get_close_matches(str(name), cls.model_fields, 1):
                    hint = f"Did you mean '{matches[0]}'?"
                raise ValueError(f"unknown setting '{name}'. {hint}")
        return values

    @classmethod
    def from_options(cls, /, **values: Any) -> Self:
        """Validate a user's `values`, in which `None` selects the default."""
        given = {name: value for name, value in values.items() if value is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            detail = error.errors()[0]
            message = detail["msg"].removeprefix("Value error, ")
            # The location also names the member of a union, as in constrained-float.
            name = ".".join(
                str(part) for part in detail["loc"] if not _UNION_MEMBER.search(str(part))
            )
            if name and isinstance(detail["input"], dict):
                message = f"{name}: {message}"
            elif name:
                message = f"{name} = {reprlib.repr(detail['input'])}: {message}"
            raise PointprimeError(f"Bad setting: {message}") from None


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the first height must not be above the second.")
    return bounds


def _convert_to_set(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


HeightBounds = Annotated[tuple[NonNegative, NonNegative], AfterValidator(_check_ascending)]
ClassSet = Annotated[
    tuple[ClassCode, ...],
    Field(min_length=1),
    BeforeValidator(_convert_to_set),
    AfterValidator(lambda codes: tuple(sorted(set(codes)))),
]


class Source(StrictModel):
    """Training files whose class codes mean the same, such as those of one producer."""

    files: Annotated[tuple[Annotated[str, Field(pattern=r"[^./]")], ...], Field(min_length=1)]
    codes: dict[ClassCode, ClassSet] | None = None  # the classes that each raw code may be
    weight: Positive | None = None  # its share of the crops, relative to the other sources


class ReadOptions(StrictModel):
    """How to interpret files that do not describe themselves completely."""

    units: Units | None = None  # of files that state none
    vertical_units: LengthUnits | None = None  # of z, in files that state none for it
    up_axis: Axis | None = None  # of files without a CRS
    columns: tuple[str, ...] | None = None  # names for the columns of files without a header
    label_file: str | None = None  # suffix, or path, of a file with one class code per point
    noise_codes: tuple[ClassCode, ...] | None = None  # LAS classification codes that mark noise
    assume_airborne: bool | None = None  # whatever its density suggests

    @property
    def read_options(self) -> "ReadOptions":
        """These options alone, without the fields that a subclass adds."""
        return ReadOptions(**{name: getattr(self, name) for name in ReadOptions.model_fields})


class InferenceOptions(ReadOptions):
    """The options of the verbs that apply a model."""

    tile_points: Count | None = None
    label_field: str | None = None
    confidence: bool = False
    height: bool = False
    vegetation_heights: HeightBounds | None = None  # metres
    keep_classes: tuple[ClassCode, ...] = ()  # points with these codes in the input keep them
    merge: dict[ClassCode, ClassCode] = Field(default_factory=dict)  # from a code to its new code
    count: Annotated[Count, Field(le=1000)] = 100  # of the points to suggest
    min_points: Annotated[int, Field(ge=0)] = 0  # of a class that counts in the mean score
    min_score: Proportion = 0.5
    votes: Annotated[Count, Field(le=1000)] = 1
    devices: Annotated[Count, Field(le=256)] = 1

    @classmethod
    def from_arguments(cls, read_options: dict[str, Any], **options: Any) -> Self:
        """Validate a verb's named `options`, and its other keyword arguments as read options."""
        return cls.from_options(**dict(ReadOptions.from_options(**read_options)), **options)


class Augmentation(StrictModel):
    """Random transforms of crops. `cuboid` and `drop` apply only to views."""

    rotation: Annotated[NonNegative, Field(le=360)] | None = None  # maximum degrees about z
    flip: bool | Literal["x", "y"] | None = None  # both axes or one, each with probability 0.5
    scale: ProportionBelowOne = 0.1  # the maximum relative change in size
    slope: Annotated[NonNegative, Field(le=10)] | None = None  # maximum, as rise over run
    thin: PositiveProportion | None = None  # the minimum fraction of points that is kept
    min_density: Positive | None = None  # points per square metre, down to which crops are thinned
    jitter: NonNegative = 0  # metres: the maximum standard deviation of simulated height errors
    occlusion: Proportion = 0  # the probability that a crop loses most of its covered ground
    noise: Proportion = 0  # the probability that a crop gets simulated low and high noise
    mix: Proportion | None = None  # the probability of stripe mixing, in segmentation
    cuboid: Proportion = 0.6  # the minimum fraction of each side that is kept
    drop: Proportion = 0.2  # the side of a deleted box, as a fraction of the extent
    drop_inputs: Proportion = 0.2  # the probability of zeroing a view's inputs, or not_last_return


class VolumesSettings(StrictModel):
    """The settings of the objective `volumes`."""

    size: Length | None = None  # the side of a volume, in metres
    pairs: MatrixSide = 1024  # the maximum number of volumes that a step contrasts
    temperature: Temperature = 0.1
    prototypes: MatrixSide = 128
    cluster_weight: NonNegative = 1


class ShapesSettings(StrictModel):
    """The settings of the objective `shapes`."""

    unit: Length | None = None  # metres: masks and neighbourhoods are multiples of it
    mask: ProportionBelowOne = 0.3  # approximately the mean fraction of masked points
    sites: PointCount = 4096  # the maximum number in one step's loss


class SceneSettings(StrictModel):
    """The settings of the objectives `depthcontrast` and `byol`."""

    momentum: Proportion = 0.999  # the teacher's EMA decay per step
    queue: Annotated[Count, Field(le=1 << 22)] = 1024  # depthcontrast only: the number of negatives
    temperature: Temperature = 0.1  # depthcontrast only


class SelfTrainingSettings(StrictModel):
    """The settings of self-training on the files of `--unlabelled`."""

    start: Proportion = 0.5  # the fraction of the steps before pseudo-labels are used
    weight: NonNegative = 0.5  # of the loss on pseudo-labels
    momentum: Proportion = 0.995  # the teacher's EMA decay per step
    keep: PositiveProportion = 0.9  # the most confident fraction of each class's pseudo-labels
    temperature: Temperature = 0.7


class SimulationSettings(StrictModel):
    """The settings of the supervised loss on simulated scenes, in pretraining."""

    share: Proportion | None = None  # of the crops, that are simulated
    ignore: tuple[str, ...] = ()  # the names of simulated classes that are left out of the loss


class FewLabelsSettings(StrictModel):
    """The settings of the procedure for sparsely labelled clouds, in segmentation."""

    enabled: bool | None = None
    keep: PositiveProportion = 0.7  # the most confident fraction of each class's pseudo-labels
    simulated: bool = True  # whether to train on simulated crops, if the initial model did


class Settings(ReadOptions):
    """The settings of `pretrain` and `finetune`, as the user requests them."""

    seed: Seed = 0
    steps: Annotated[Count, Field(le=1_000_000_000)] | None = None
    epochs: Duration | None = None
    minutes: Duration | None = None

    # The network
    init: str | None = None  # the model whose backbone training starts from
    init_sha256: str | None = None  # the digest of that model's file
    backbone: BackboneName | None = None
    voxel_size: VoxelSize | tuple[VoxelSize, VoxelSize, VoxelSize] | None = None  # metres
    radius: Radius | None = None  # metres: of the smallest balls in PointNet++ and VoteNet
    inputs: tuple[Input, ...] | None = None
    widths: Widths | None = None  # the channels of each level of the U-Net, finest first

    # Classes
    label_field: str | None = None
    labels: str | None = None  # a file of labelled points or polygons
    labels_sha256: str | None = None  # the digest of that file
    unlabelled_code: ClassCode = 0
    ignore: tuple[ClassCode, ...] = ()
    merge: dict[ClassCode, ClassCode] = Field(default_factory=dict)  # from a code to its new code
    names: dict[ClassCode, str] = Field(default_factory=dict)
    classes: tuple[str, ...] | None = None  # the only ones to learn, by name or code
    sources: tuple[Source, ...] = ()
    ground_tolerance: NonNegative = 0  # metres from the labelled ground: any point may be ground
    vegetation_heights: HeightBounds | None = None  # metres: these decide codes 3, 4 and 5
    airborne_only: bool = False  # whether the model refuses data that is plainly not airborne
    fraction: PositiveProportion = 1
    subset: Literal["seeded", "community"] = "seeded"  # how `fraction` selects files

    # Batches
    crops: CropCount | None = None  # per step, on all devices together
    crops_at_once: CropCount | None = None  # the micro-batch size on one device
    crop_points: PointCount | None = None
    rare_crops: Proportion = 0.5  # the probability of a class-balanced centre
    augmentation: Augmentation = Augmentation()

    # Learning
    method: str = "shapes"  # a registered objective, or module:Class
    task: str = "segment"  # a registered task
    detector: Literal["tuned", "votenet"] = "tuned"
    freeze: bool = False
    class_balance: Proportion = 1 / 3  # the exponent of the inverse frequencies that weight classes
    lovasz: NonNegative = 1  # the weight of the Lovász loss in segmentation
    precision: Precision = "auto"  # mixed precision where bfloat16 is faster
    optimiser: OptimiserName = "muon"
    learning_rate: Positive = 4e-3
    warm_up: Proportion = 0.05  # of the steps
    decay: Proportion = 0  # the rate's factor after cosine decay, or at each of `decay_at`
    decay_at: tuple[Proportion, ...] = ()  # the milestones of step decay, as step fractions
    weight_decay: NonNegative = 0.3
    self_training: SelfTrainingSettings = SelfTrainingSettings()
    few_labels: FewLabelsSettings = FewLabelsSettings()
    simulation: SimulationSettings = SimulationSettings()
    shapes: ShapesSettings = ShapesSettings()
    volumes: VolumesSettings = VolumesSettings()
    scenes: SceneSettings = SceneSettings()
    objective: dict[str, JsonValue] = Field(default_factory=dict)  # of a custom objective

    # These change no result, so they may change when a run is resumed.
    checkpoint_seconds: NonNegative = 60
    tensorboard: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] | None = None  # that load batches, per device

    @field_validator("objective", mode="before")
    @classmethod
    def _convert_to_toml_values(cls, values: Any) -> Any:
        """Return `values` as a resumed run reads them from config.toml: tuples become lists."""
        if not values or not isinstance(values, dict):
            return values
        try:
            return tomllib.loads(tomli_w.dumps(values))
        except TypeError:
            raise ValueError(
                "config.toml can hold only numbers, strings, booleans, lists and tables."
            ) from None

    @model_validator(mode="after")
    def _check_single_length(self) -> Self:
        if sum(getattr(self, name) is not None for name in DURATION_SETTINGS) > 1:
            raise ValueError("give only one of steps, epochs and minutes.")
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`, in which `None` restores the default."""
        return self.from_options(**self.model_dump(exclude_unset=True) | changes)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the values by the dotted names that `--set` takes."""
        flat: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, StrictModel):
                flat |= {f"{name}.{key}": item for key, item in value}
            else:
                flat[name] = value
        return flat


class ResolvedSettings(Settings):
    """Settings in which everything that follows from the data has been derived."""

    backbone: BackboneName
    voxel_size: VoxelSize | tuple[VoxelSize, VoxelSize, VoxelSize]
    inputs: tuple[Input, ...]
    crops: CropCount
    crop_points: PointCount


class ComparisonOptions(StrictModel):
    """The options of `compare`."""

    methods: Annotated[tuple[str, ...], Field(min_length=1)]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=MAX_SEED_COUNT)]
    fractions: Annotated[tuple[PositiveProportion, ...], Field(min_length=1)]
    min_points: Annotated[int, Field(ge=0)]
    equal_time: bool

    @model_validator(mode="after")
    def _check_distinct_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds must be distinct, as a repeated run understates the variance.")
        return self
