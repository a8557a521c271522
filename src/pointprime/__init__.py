"""Pretrain on unlabelled point clouds, fine-tune on few labels, and label the rest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pointprime.backbones.pointnet2 import PointNet2 as PointNet2
    from pointprime.backbones.unet import SparseUNet as SparseUNet
    from pointprime.comparison.compare import compare as compare
    from pointprime.data.batch import Batch as Batch
    from pointprime.datasets.dataset import Dataset as Dataset
    from pointprime.datasets.registry import register_dataset as register_dataset
    from pointprime.errors import PointprimeError as PointprimeError
    from pointprime.models.loading import load_model as load_model
    from pointprime.models.loading import save_backbone as save_backbone
    from pointprime.models.model import Model as Model
    from pointprime.objectives.registry import register_objective as register_objective
    from pointprime.objectives.scenes import Byol as Byol
    from pointprime.objectives.scenes import DepthContrast as DepthContrast
    from pointprime.objectives.shapes import Shapes as Shapes
    from pointprime.objectives.volumes import Volumes as Volumes
    from pointprime.pipeline.task import Task as Task
    from pointprime.tasks.detection.network import Detector as Detector
    from pointprime.tasks.registry import register_task as register_task
    from pointprime.tasks.segmentation.network import Segmenter as Segmenter
    from pointprime.workflows.demo import demo as demo
    from pointprime.workflows.embed import embed as embed
    from pointprime.workflows.evaluate import evaluate as evaluate
    from pointprime.workflows.export import export as export
    from pointprime.workflows.finetune import finetune as finetune
    from pointprime.workflows.inspect import inspect as inspect
    from pointprime.workflows.predict import predict as predict
    from pointprime.workflows.pretrain import pretrain as pretrain
    from pointprime.workflows.score import score as score
    from pointprime.workflows.suggest import suggest as suggest

__version__ = "0.2.0"

# Each name is imported on first use, so that `pointprime --help` does not wait for torch.
_MODULES = {
    "Batch": "data.batch",
    "PointNet2": "backbones.pointnet2",
    "SparseUNet": "backbones.unet",
    "Detector": "tasks.detection.network",
    "Segmenter": "tasks.segmentation.network",
    "Byol": "objectives.scenes",
    "DepthContrast": "objectives.scenes",
    "Shapes": "objectives.shapes",
    "Volumes": "objectives.volumes",
    "PointprimeError": "errors",
    "Model": "models.model",
    "load_model": "models.loading",
    "save_backbone": "models.loading",
    "Dataset": "datasets.dataset",
    "register_dataset": "datasets.registry",
    "Task": "pipeline.task",
    "register_task": "tasks.registry",
    "register_objective": "objectives.registry",
    "compare": "comparison.compare",
    "demo": "workflows.demo",
    "embed": "workflows.embed",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "finetune": "workflows.finetune",
    "inspect": "workflows.inspect",
    "predict": "workflows.predict",
    "pretrain": "workflows.pretrain",
    "score": "workflows.score",
    "suggest": "workflows.suggest",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pointprime' has no attribute {name!r}")
    return getattr(import_module(f"pointprime.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
