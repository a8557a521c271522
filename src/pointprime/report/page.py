"""`report.html`: one page that works offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from pointprime.data.scan import Scan
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.spec import ModelBase
from pointprime.report import charts
from pointprime.report.preview import make_preview
from pointprime.report.viewer import make_viewer
from pointprime.results import Scores
from pointprime.settings import Settings
from pointprime.storage.directory import OutputDirectory
from pointprime.tasks.registry import get_task
from pointprime.tasks.segmentation.probe import FeatureMap
from pointprime.training.run_directory import REPORT_FILE
from pointprime.training.run_writer import RunWriter


def write_run_report(
    writer: RunWriter,
    model: ModelBase,
    settings: Settings,
    scan: Scan,
    device: str,
    scores: Scores | None = None,
    maps: Sequence[FeatureMap] = (),
) -> None:
    """Write a run's report. It shows `scan` in 3D, a validation file if there are `scores`."""
    write_page(
        "run",
        writer.directory,
        task=get_task(model.spec.task) if model.spec.task else None,
        settings=settings,
        minutes=writer.run.compute_training_seconds() / 60,
        scores=scores,
        records=writer.run.read_metrics(),
        maps=maps,
        **make_view_context(model, scan, device, writer.directory.path),
    )


def make_view_context(
    model: ModelBase, scan: Scan, device: str, spill_directory: Path
) -> dict[str, Any]:
    """Return the template variables of the 3D view of `model` on `scan`."""
    preview = make_preview(Predictor(model, device), scan, spill_directory)
    palette = model.spec.classes.get_colours() if model.spec.classes else {}
    viewer = make_viewer(preview, palette) if preview else None
    return {"viewer": viewer, "scan_name": scan.path.name, "palette": palette}


def render_template(template: str, **context: Any) -> str:
    """Return the page of the template of this name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pointprime.report"), autoescape=True, trim_blocks=True
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["basename"] = lambda path: Path(path).name
    environment.globals["charts"] = charts
    return environment.get_template(f"{template}.html.jinja").render(**context)


def write_page(
    template: str,
    directory: OutputDirectory,
    metadata: dict[str, Any] | None = None,
    **context: Any,
) -> None:
    """Render the template of this name into the report of `directory`."""
    name = directory.path.resolve().name
    page = render_template(template, name=name, plotly=get_plotlyjs(), **context)
    directory.write_bytes(REPORT_FILE, page.encode(errors="replace"), metadata)
