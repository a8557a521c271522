"""One command for each verb. They import nothing heavy until they run."""

from typing import Annotated, Any

import typer

import pointprime
from pointprime.cli import options

app = typer.Typer(
    help=pointprime.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run_verb(verb: str, parameters: dict[str, Any]) -> None:
    from pointprime.cli.console import run_command  # here, so that --help starts quickly

    run_command(verb, parameters)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"pointprime {pointprime.__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None: ...


@app.command()
def demo(
    out: options.OutDirectory = "pointprime-demo",
    task: options.Task = None,
    steps: options.Steps = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Pretrain, fine-tune and predict on simulated scans, with no download."""
    _run_verb("demo", locals())


@app.command()
def inspect(
    data: options.Data,
    label_field: options.LabelField = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    json: options.Json = False,
) -> None:
    """Describe the files' contents, and the settings that would be derived from them."""
    _run_verb("inspect", locals())


@app.command()
def pretrain(
    out: options.OutRun,
    data: options.TrainingData = None,
    method: options.Method = None,
    init: options.Init = None,
    backbone: options.Backbone = None,
    probe: options.Probe = None,
    fraction: options.Fraction = None,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    voxel_size: options.VoxelSize = None,
    inputs: options.Inputs = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    label_field: options.LabelField = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    config: options.Config = None,
    settings: options.Set = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    tensorboard: options.TensorBoard = False,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Pretrain a backbone on unlabelled point clouds."""
    _run_verb("pretrain", locals())


@app.command()
def finetune(
    out: options.OutRun,
    data: options.TrainingData = None,
    labels: options.Labels = None,
    init: options.Init = None,
    unlabelled: options.SelfTrainOn = None,
    task: options.Task = None,
    backbone: options.Backbone = None,
    val: options.Val = None,
    fraction: options.Fraction = None,
    subset: options.Subset = None,
    freeze: options.Freeze = False,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    voxel_size: options.VoxelSize = None,
    inputs: options.Inputs = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    label_field: options.LabelField = None,
    unlabelled_code: options.UnlabelledCode = None,
    classes: options.Classes = None,
    ignore: options.Ignore = None,
    merge: options.Merge = None,
    names: options.Names = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    config: options.Config = None,
    settings: options.Set = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    tensorboard: options.TensorBoard = False,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train on labelled point clouds, from a pretrained run or from scratch."""
    _run_verb("finetune", locals())


@app.command()
def evaluate(
    run: options.Run,
    data: options.Data,
    out: options.OutReport = None,
    merge: options.Merge = None,
    min_points: options.MinPoints = None,
    votes: options.Votes = None,
    label_field: options.LabelField = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    assume_airborne: options.AssumeAirborne = False,
    tile_points: options.TilePoints = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Score a model on labelled files, per class."""
    _run_verb("evaluate", locals())


@app.command()
def score(
    predicted: options.Predicted,
    reference: options.Reference,
    out: options.OutReport = None,
    merge: options.Merge = None,
    ignore: options.Ignore = None,
    names: options.Names = None,
    min_points: options.MinPoints = None,
    label_field: options.LabelField = None,
    predicted_field: options.PredictedField = None,
    unlabelled_code: options.UnlabelledCode = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Score labelled files against reference files with the same points. It needs no model."""
    _run_verb("score", locals())


@app.command()
def suggest(
    run: options.Run,
    data: options.Data,
    out: options.OutFile,
    count: options.Count = None,
    labels: options.LabelsSoFar = None,
    names: options.Names = None,
    seed: options.Seed = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    noise_codes: options.NoiseCodes = None,
    assume_airborne: options.AssumeAirborne = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write the most informative points to label next, as CSV and as a page to label them in."""
    _run_verb("suggest", locals())


@app.command()
def predict(
    run: options.Run,
    data: options.Data,
    out: options.OutDirectory,
    keep_classes: options.KeepClasses = None,
    merge: options.Merge = None,
    confidence: options.Confidence = False,
    height: options.Height = False,
    vegetation_heights: options.VegetationHeights = None,
    min_score: options.MinScore = None,
    votes: options.Votes = None,
    submission: options.Submission = False,
    label_field: options.LabelField = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    assume_airborne: options.AssumeAirborne = False,
    tile_points: options.TilePoints = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a copy of each file with predicted labels, or a file of detected boxes."""
    _run_verb("predict", locals())


@app.command()
def embed(
    run: options.Run,
    data: options.Data,
    out: options.OutDirectory,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    assume_airborne: options.AssumeAirborne = False,
    tile_points: options.TilePoints = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write every point's features, and a copy coloured by them."""
    _run_verb("embed", locals())


@app.command()
def compare(
    labelled: options.Labelled,
    val: options.RequiredVal,
    out: options.OutDirectory,
    labels: options.LabelDraws = None,
    unlabelled: options.Unlabelled = None,
    task: options.Task = None,
    backbone: options.Backbone = None,
    methods: options.Methods = None,
    seeds: options.Seeds = None,
    fractions: options.Fractions = None,
    min_points: options.MinPoints = None,
    equal_time: options.EqualTime = False,
    runs_only: options.RunsOnly = False,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    pretrain_steps: options.PretrainSteps = None,
    pretrain_minutes: options.PretrainMinutes = None,
    voxel_size: options.VoxelSize = None,
    inputs: options.Inputs = None,
    units: options.Units = None,
    vertical_units: options.VerticalUnits = None,
    up_axis: options.UpAxis = None,
    columns: options.Columns = None,
    label_file: options.LabelFile = None,
    noise_codes: options.NoiseCodes = None,
    label_field: options.LabelField = None,
    unlabelled_code: options.UnlabelledCode = None,
    classes: options.Classes = None,
    ignore: options.Ignore = None,
    merge: options.Merge = None,
    names: options.Names = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    pretrain_recipe: options.PretrainRecipe = None,
    config: options.Config = None,
    settings: options.Set = None,
    device: options.Device = "auto",
    devices: options.Devices = None,
    resume: options.AlwaysResume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Compare pretraining with training from scratch, over seeds and label fractions."""
    _run_verb("compare", locals())


@app.command()
def export(
    run: options.Run,
    to: options.To,
    out: options.OutFile,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a run's backbone for another toolbox."""
    _run_verb("export", locals())
