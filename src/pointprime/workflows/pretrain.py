"""`pretrain`: learn without labels."""

from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.datasets.subsets import select_fraction
from pointprime.distributed import is_main_process
from pointprime.models.loading import convert_to_bytes, get_model_reference
from pointprime.models.start import load_start
from pointprime.objectives.registry import Objective, get_objective, load_objective
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.defaults import get_requested_inputs
from pointprime.pipeline.inputs import list_input_files, make_scan_opener, open_scans
from pointprime.pipeline.pretraining import make_health_monitor, prepare_pretraining
from pointprime.pipeline.training_run import resolve_requested_settings, summarise_run, train_model
from pointprime.pipeline.training_setup import TrainingRequest
from pointprime.pipeline.verb import define_verb
from pointprime.recipes import merge_settings
from pointprime.report.page import write_run_report
from pointprime.results import TrainingResult
from pointprime.tasks.segmentation.probe import Probe
from pointprime.training.device import choose_device
from pointprime.training.provenance import list_no_labels
from pointprime.training.run_writer import open_run
from pointprime.training.source_digest import compute_source_digest


@define_verb
def pretrain(
    data: Data,
    out: PathLike,
    *,
    method: str | Objective | None = None,
    init: PathLike | None = None,
    probe: Data | None = None,
    device: str = "auto",
    devices: int = 1,
    recipe: str | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> TrainingResult:
    """Pretrain a backbone on the unlabelled clouds `data`, into the run directory `out`.

    `method` is an objective's name, its class, or `module:Class`. It continues the backbone of the
    run `init`, or else starts from scratch. Labelled `probe` files measure progress, and change no
    weight. `options` are settings, such as `steps` or `voxel_size`.
    """
    torch_device = choose_device(device)
    if method := method or merge_settings(recipe, config, options).get("method"):
        options["method"] = load_objective(method)
    options["init"] = None if init is None else get_model_reference(init)
    with open_run(out, resume, overwrite) as writer:
        settings = resolve_requested_settings(writer, recipe, config, options)
        start, settings = load_start(settings, writer.run)
        paths = select_fraction(find_files(data, "pretrain", settings.label_file), settings)
        fields = get_requested_inputs(settings, start.spec if start else None).fields
        scans = open_scans(paths, make_scan_opener(settings), fields)
        writer.directory.protect_inputs(list_input_files([data, probe or []], scans))

        request = TrainingRequest(settings, scans, [], start, writer.directory.path)
        setup = prepare_pretraining(request, torch_device)
        backbone_only = setup.model  # what the report shows, as the files need have no labels
        if start and start.spec.task:
            setup = start.task.keep_head(request, setup)
        linear_probe = Probe(probe, setup, writer, torch_device) if probe else None
        measure_probe = linear_probe.measure_accuracy if linear_probe else None
        monitor = make_health_monitor(setup, torch_device, measure_probe)
        digest = compute_source_digest(get_objective(setup.settings.method))
        settings = train_model(
            writer, request, setup, torch_device, list_no_labels, digest, monitor
        )
        if is_main_process():
            writer.save_model(convert_to_bytes(setup.model, writer.run.model_path))
            maps = linear_probe.compute_feature_maps() if linear_probe else []
            write_run_report(writer, backbone_only, settings, scans[0], device, maps=maps)
        return summarise_run(writer.run, settings)
