"""An objective and a task that are defined outside the package, as a user's would be."""

import numpy as np
import torch
from torch import nn

import pointprime as pp
from pointprime.data.crops import SceneBatches
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.task import ClassScore
from pointprime.pipeline.training_setup import TrainingSetup


class HeightRegression(nn.Module):
    """Predicts the height of each site above the batch's lowest point."""

    def __init__(self, backbone, weight: float = 1, hidden: tuple[int, ...] | None = None):
        super().__init__()
        self.backbone = backbone
        self.weight = weight
        self.hidden = hidden
        self.head = nn.Linear(backbone.width, 1)

    def compute_errors(self, batch):
        encoding = self.backbone(batch)
        heights = batch.xyz[encoding.site_points, 2] - batch.xyz[:, 2].min()
        return (self.head(encoding.site_features)[:, 0] - heights).abs()

    def forward(self, batch):
        return {"height": self.weight * self.compute_errors(batch).mean()}


class HeightTask(pp.Task):
    """Its score is the percentage of sites whose height is right to within two metres."""

    name = "height"
    metric_name = "Accuracy"

    def build_network(self, spec, backbone):
        return HeightRegression(backbone)

    def prepare_training(self, request):
        derived = request.derive_settings()
        spec = derived.spec.model_copy(update={"task": self.name})
        model = request.build_model(spec, self.build_network)
        batches = SceneBatches(request.make_sampler(derived))
        return TrainingSetup(derived.settings, model, model.network, batches)

    def check_label_source(self, scan, field, classes=None):
        """The coordinates are the labels."""

    def _compute_errors(self, predictor, scan):
        tiles = predictor.map_tiles(predictor.network.compute_errors, scan)
        return torch.cat([errors for _, errors in tiles])

    def evaluate_scans(self, predictor, scans):
        errors = torch.cat([self._compute_errors(predictor, scan) for scan in scans])
        accuracy = 100 * float((errors < 2).float().mean())
        return {"task": self.name, "accuracy": accuracy, "sites": len(errors)}

    def get_class_scores(self, scores):
        return [ClassScore((None, "all sites"), scores["accuracy"], scores["sites"])]

    def plan_output(self, predictor, scan, relative_path):
        def write_errors(path):
            errors = self._compute_errors(predictor, scan).cpu().numpy()
            with path.open("wb") as stream:
                np.save(stream, errors)
            return {"sites": len(errors)}

        return OutputJob([relative_path.with_suffix(".errors.npy")], write_errors)
