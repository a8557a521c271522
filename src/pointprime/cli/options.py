"""The commands' arguments and options, as annotated types for Typer."""

from typing import Annotated, Any

from typer import Argument, Option

_DATA = "Files, directories, globs, @list.txt, or the root of a known dataset."
DATA_OPTIONS = ("--val", "--probe", "--unlabelled", "--labelled", "--reference")
VALUE_SEPARATOR = "\0"  # no argument of a program can contain it
# The panels of --help.
_LENGTH = "Length (one of these; default: from the data)"
_READING = "Reading"
_CLASSES = "Classes"


def _make_option(
    text: str, *names: str, metavar: str | None = None, panel: str | None = None
) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Data = Annotated[list[str], Argument(metavar="DATA...", help=_DATA, show_default=False)]
TrainingData = Annotated[
    list[str] | None, Argument(metavar="DATA...", help=_DATA, show_default=False)
]
Run = Annotated[
    str, Argument(metavar="RUN", help="A run directory, its model.safetensors, or airborne.")
]
OutRun = Annotated[str, _make_option("The directory of the new run.", metavar="RUN")]
OutDirectory = Annotated[str, _make_option("The output directory.", metavar="DIR")]
Json = Annotated[bool, _make_option("Print one JSON document on standard output.", "--json")]
Device = Annotated[
    str, _make_option("auto, cpu, or a torch device such as cuda:1.", metavar="NAME")
]
OutFile = Annotated[str, _make_option("The file to write.", metavar="FILE")]
Devices = Annotated[int | None, _make_option("The number of GPUs, or of CPU processes, to use.")]
TensorBoard = Annotated[bool, _make_option("Also log to RUN/tensorboard.", "--tensorboard")]
To = Annotated[str, _make_option("votenet, mmdetection3d or spconv.", metavar="FORMAT")]
Overwrite = Annotated[bool, _make_option("Replace what pointprime wrote in --out.", "--overwrite")]
Resume = Annotated[bool, _make_option("Resume the run in --out.", "--resume")]

Steps = Annotated[int | None, _make_option("Optimiser steps.", panel=_LENGTH)]
Epochs = Annotated[float | None, _make_option("Passes over the data.", panel=_LENGTH)]
Minutes = Annotated[float | None, _make_option("Time to spend on training.", panel=_LENGTH)]

Seed = Annotated[int | None, _make_option("The random seed. Default 0.")]
Recipe = Annotated[str | None, _make_option("A named set of settings.", metavar="NAME")]
Config = Annotated[
    str | None, _make_option("Settings that override the recipe's.", metavar="FILE.toml")
]
Set = Annotated[
    list[str] | None,
    _make_option(
        "Any setting, in TOML syntax, such as learning_rate=0.002 or objective.weight=2.",
        "--set",
        metavar="NAME=VALUE",
    ),
]
Method = Annotated[
    str | None,
    _make_option(
        "The objective: shapes (default), volumes, depthcontrast, byol, or your own as "
        "module:Class, with the module in the current directory or on PYTHONPATH.",
        metavar="NAME",
    ),
]
Backbone = Annotated[str | None, _make_option("unet or pointnet2.", metavar="NAME")]
Task = Annotated[str | None, _make_option("segment or detect.", metavar="NAME")]
Init = Annotated[str | None, _make_option("Start from this run's backbone.", metavar="RUN")]
Labels = Annotated[
    str | None,
    _make_option(
        "Take labels from this file, and not from the clouds: a CSV with x,y,z,class, or points "
        "or polygons in a GIS vector file.",
        metavar="FILE",
    ),
]
LabelDraws = Annotated[
    list[str] | None,
    _make_option(
        "Files of point or polygon labels, as in finetune. Each is one replicate.",
        "--labels",
        metavar="FILE...",
    ),
]
Val = Annotated[
    list[str] | None, _make_option("Labelled files to score at the end.", metavar="DATA...")
]
Fraction = Annotated[
    float | None, _make_option("Use this fraction of the files, or of --labels, from 0 to 1.")
]
Subset = Annotated[
    str | None,
    _make_option(
        "How --fraction chooses: seeded, or community for SemanticKITTI's lists.", metavar="NAME"
    ),
]
Probe = Annotated[
    list[str] | None,
    _make_option("Labelled files for a linear probe of the features.", metavar="DATA..."),
]
Votes = Annotated[
    int | None, _make_option("Test-time augmentation: the number of passes to average. Default 1.")
]
Submission = Annotated[bool, _make_option("Also write SemanticKITTI's test zip.", "--submission")]
Freeze = Annotated[bool, _make_option("Freeze the backbone, and train only the head.", "--freeze")]
Confidence = Annotated[bool, _make_option("Also write each label's probability.", "--confidence")]
Height = Annotated[
    bool, _make_option("Also write each point's height above the predicted ground.", "--height")
]
VegetationHeights = Annotated[
    list[str] | None,
    _make_option("The metres at which medium and high vegetation start.", metavar="0.5,2"),
]

KeepClasses = Annotated[
    list[str] | None,
    _make_option("Points that have these codes keep them.", metavar="2,9", panel=_CLASSES),
]
OutReport = Annotated[str | None, _make_option("Write an error report there.", metavar="DIR")]
Predicted = Annotated[
    list[str], Argument(metavar="PREDICTED...", help="The files to score.", show_default=False)
]
Reference = Annotated[
    list[str], _make_option("Files of the same names, with the true labels.", metavar="DATA...")
]
PredictedField = Annotated[
    str | None,
    _make_option("That of PREDICTED, if it is not --label-field.", metavar="NAME", panel=_CLASSES),
]
Count = Annotated[int | None, _make_option("The number of points. Default 100.", metavar="N")]
LabelsSoFar = Annotated[
    str | None, _make_option("The labels so far, as in finetune.", metavar="FILE")
]

MinScore = Annotated[
    float | None, _make_option("The minimum score of a box that is written. Default 0.5.")
]

Labelled = Annotated[list[str], _make_option("Files to fine-tune on.", metavar="DATA...")]
RequiredVal = Annotated[list[str], _make_option("Labelled files to score on.", metavar="DATA...")]
Unlabelled = Annotated[
    list[str] | None,
    _make_option("Files to pretrain and self-train on. Default: --labelled.", metavar="DATA..."),
]
SelfTrainOn = Annotated[
    list[str] | None,
    _make_option("Unlabelled files to self-train on. Segmentation only.", metavar="DATA..."),
]
EqualTime = Annotated[
    bool,
    _make_option("Also train from scratch for as long as the slowest variant.", "--equal-time"),
]
RunsOnly = Annotated[
    bool,
    _make_option("With --labels: train only --methods, and write no tables.", "--runs-only"),
]
Methods = Annotated[
    list[str] | None,
    _make_option(
        "The variants to compare with scratch, such as forest, shapes+simulated+self-training or "
        "module:Class. Default: those that suit the data and the labels.",
        "--methods",
        "--method",
        metavar="A,B",
    ),
]
Seeds = Annotated[
    str | None,
    _make_option(
        "A seed count, or a list such as 0,1,2. Default 3, or 1 with several --labels.", metavar="N"
    ),
]
Fractions = Annotated[
    list[str] | None,
    _make_option(
        "Fractions of the labelled files, or of --labels. Default 1.",
        "--fractions",
        "--fraction",
        metavar="0.1,1",
    ),
]
MinPoints = Annotated[int | None, _make_option("Leave classes with fewer points out of the mean.")]
PretrainSteps = Annotated[
    int | None, _make_option("Steps of pretraining, if they differ.", panel=_LENGTH)
]
PretrainMinutes = Annotated[
    float | None, _make_option("Minutes of pretraining, if they differ.", panel=_LENGTH)
]
PretrainRecipe = Annotated[
    str | None, _make_option("The recipe of pretraining, if it differs.", metavar="NAME")
]
AlwaysResume = Annotated[bool, Option("--resume", hidden=True)]

VoxelSize = Annotated[
    float | None, _make_option("In metres. Default: from the data.", panel=_READING)
]
Units = Annotated[
    str | None,
    _make_option(
        "Of files that state none: m, km, cm, mm, ft, us-ft, in or degrees.",
        metavar="UNIT",
        panel=_READING,
    ),
]
VerticalUnits = Annotated[
    str | None,
    _make_option("Of z, in files that state none for it.", metavar="UNIT", panel=_READING),
]
UpAxis = Annotated[
    str | None,
    _make_option("Of files without a CRS: z, y, x, -z, -y or -x.", metavar="AXIS", panel=_READING),
]
Columns = Annotated[
    list[str] | None,
    _make_option("Names for columns without a header.", metavar="x,y,z,intensity", panel=_READING),
]
LabelFile = Annotated[
    str | None,
    _make_option(
        "The suffix, or path, of a file with one code per point.", metavar=".labels", panel=_READING
    ),
]
NoiseCodes = Annotated[
    list[str] | None,
    _make_option(
        "LAS codes that mark noise, or none. Default 7,18.", metavar="A,B", panel=_READING
    ),
]
AssumeAirborne = Annotated[
    bool,
    _make_option("Do not refuse data that looks terrestrial.", "--assume-airborne", panel=_READING),
]
Inputs = Annotated[
    list[str] | None,
    _make_option(
        "Any of height, offset, floor, intensity, colour, returns, not_last_return and ground; "
        "or none.",
        metavar="A,B",
        panel=_READING,
    ),
]
TilePoints = Annotated[
    int | None, _make_option("The maximum points per tile. Fewer need less memory.", panel=_READING)
]
LabelField = Annotated[
    str | None,
    _make_option(
        "The field of class codes. Default: classification.", metavar="NAME", panel=_CLASSES
    ),
]
UnlabelledCode = Annotated[
    int | None, _make_option("The code of unlabelled points. Default 0.", panel=_CLASSES)
]
Classes = Annotated[
    list[str] | None,
    _make_option("The only classes to learn, by name or code.", metavar="A,B", panel=_CLASSES),
]
Ignore = Annotated[
    list[str] | None,
    _make_option("Codes to leave out of loss and score.", metavar="7,18", panel=_CLASSES),
]
Merge = Annotated[
    list[str] | None, _make_option("Map codes to another code.", metavar="3,4=5", panel=_CLASSES)
]
Names = Annotated[
    list[str] | None, _make_option("A class's name.", "--name", metavar="CODE=NAME", panel=_CLASSES)
]


def join_data_values(arguments: list[str]) -> list[str]:
    """Join the arguments after a DATA option, up to the next option, into one value.

    The shell expands `--val val/*.laz`, and all but its first file would otherwise be trained on.
    """
    options = (*DATA_OPTIONS, "--labels") if arguments[:1] == ["compare"] else DATA_OPTIONS
    joined: list[str] = []
    is_data_option = False
    for argument in arguments:
        if argument.startswith("-"):
            is_data_option = argument.partition("=")[0] in options
            joined.append(argument)
        elif is_data_option and joined[-1] not in options:
            joined[-1] += VALUE_SEPARATOR + argument
        else:
            joined.append(argument)
    return joined
