"""VoteNet (Qi et al. 2019): seeds vote for object centres, and vote clusters propose boxes."""

from collections.abc import Sequence
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torch.nn.utils.rnn import pad_sequence

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.layers import MLPHead
from pointprime.backbones.pointnet2 import SetAbstraction
from pointprime.data.batch import Batch
from pointprime.ops.boxes import apply_nms, count_points_inside, find_overlaps
from pointprime.ops.norm import NormReLU
from pointprime.ops.sampling import sample_farthest_points
from pointprime.settings import ROOM_RADIUS
from pointprime.tasks.detection.targets import MIN_BOX_POINTS
from pointprime.tasks.detection.tuned_loss import AXIS_CHANNELS, compute_tuned_losses
from pointprime.tasks.detection.vote_loss import GroundTruth, Proposals, compute_vote_losses

SEED_COUNT = 1024  # per cloud
PROPOSAL_COUNT = 256  # per cloud
CLUSTER_RADIUS = 0.3  # in the detector's length unit
CLUSTER_SIZE = 16  # votes
MIN_OBJECTNESS = 0.05
NMS_IOU = 0.25
TUNED_NMS_IOU = 0.1
MIN_SIZE_RATIO = 0.05  # of a box's side to its class's mean


class Detections(NamedTuple):
    """The boxes that were found in one cloud."""

    boxes: Tensor  # (boxes, 7) float64: centre and size in metres, and yaw in radians
    scores: Tensor  # (boxes, classes): objectness times each class's probability

    def take(self, rows: Tensor) -> "Detections":
        """Return the detections at `rows`, which are indices or a mask."""
        return Detections(self.boxes[rows], self.scores[rows])

    def fuse_boxes(self) -> "Detections":
        """Average each box's centre and size with its class's, weighted by IoU and score."""
        rows, neighbours, ious = find_overlaps(self.boxes, self.boxes)
        classes = self.scores.argmax(1)
        is_same_class = classes[rows] == classes[neighbours]
        weights = (ious * self.scores.sum(1)[neighbours] * is_same_class)[:, None]
        terms = weights * pad(self.boxes[neighbours, :6], (0, 1), value=1)  # the weight comes last
        sums = torch.zeros_like(self.boxes).index_add_(0, rows, terms)
        return self._replace(boxes=torch.cat([sums[:, :6] / sums[:, 6:], self.boxes[:, 6:]], 1))

    def apply_nms(self, iou: float) -> "Detections":
        """Apply non-maximum suppression within each class, at the threshold `iou`."""
        return self.take(apply_nms(self.boxes, self.scores.sum(1), self.scores.argmax(1), iou))


class Detector(nn.Module):
    """A backbone with VoteNet's voting and proposal heads.

    It trains on a batch whose targets have each cloud's (K, 7) `boxes` and (K,) `classes`.

    Args:
        backbone: The network that computes the seeds' features.
        sizes: (classes, 3): each class's mean box size, in metres.
        headings: The number of heading bins. 1 gives axis-aligned boxes.
        radius: In metres. VoteNet's lengths suit furniture, and all scale with this.
        tuned: Whether to use the losses of `tuned_loss` and box fusion, or VoteNet as published.
    """

    sizes: Tensor  # in the length unit

    def __init__(
        self,
        backbone: Backbone,
        sizes: Sequence[Sequence[float]],
        headings: int = 12,
        radius: float = ROOM_RADIUS,
        tuned: bool = True,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.length_unit = radius / ROOM_RADIUS  # metres
        self.tuned = tuned
        self.nms_iou = TUNED_NMS_IOU if tuned else NMS_IOU
        scaled_sizes = torch.tensor(sizes).float() / self.length_unit
        self.register_buffer("sizes", scaled_sizes, persistent=False)
        # Of objectness, the centre's offset, and then the box fields of `Proposals` in order.
        class_count = len(sizes)
        self._output_widths = (2, 3, headings, headings, class_count, 3 * class_count, class_count)
        auxiliary_width = 0
        if tuned:  # outdoors, there is also a foreground logit
            auxiliary_width = AXIS_CHANNELS + 1 if radius > ROOM_RADIUS else AXIS_CHANNELS
        self.voting = MLPHead(backbone.width, 256, 256, 3 + backbone.width + auxiliary_width)
        self.gathering = SetAbstraction(CLUSTER_RADIUS, CLUSTER_SIZE, backbone.width, (128,) * 3)
        self.proposing = MLPHead(128, 128, 128, sum(self._output_widths))
        with torch.no_grad():  # so that votes start at their seeds, and boxes at their mean sizes
            self.voting.output[:, :3] *= 0.1
            self.proposing.output.mul_(0.1)

    def schedule(self, step: int, steps: int) -> None:
        """Set batch norm's momentum for `step` of `steps`. It halves nine times, as in VoteNet."""
        min_momentum = min(25 / steps, 0.5)  # or the running statistics of a short run would lag
        momentum = max(0.5 ** (1 + 9 * step // steps), min_momentum, 0.001)
        for layer in self.modules():
            if isinstance(layer, NormReLU):
                layer.momentum = momentum

    def propose_boxes(self, batch: Batch) -> tuple[Proposals, Tensor]:
        """Return the proposals of the non-empty clouds, and their (clouds, 1, 3) origins.

        The proposals are relative to the origins, and in the length unit.
        """
        xyz, features = self.backbone(batch).sample_seeds(SEED_COUNT)
        origins = xyz[:, :1]
        seed_counts = [SEED_COUNT] * len(xyz)
        seeds = ((xyz - origins) / self.length_unit).to(features)
        split_indices = [3, 3 + self.backbone.width]
        offsets, residuals, auxiliary = self.voting(features).tensor_split(split_indices, 1)
        votes = seeds.flatten(0, 1) + offsets
        vote_features = normalize(features + residuals)
        if self.training:
            clusters = votes[sample_farthest_points(votes, seed_counts, PROPOSAL_COUNT)]
        else:  # seeds are in farthest-point order, and cover a scene more evenly than votes
            clusters = votes.view_as(seeds)[:, :PROPOSAL_COUNT]
        outputs = self.proposing(self.gathering(votes, vote_features, seed_counts, clusters))
        outputs = outputs.view(len(xyz), PROPOSAL_COUNT, -1)
        objectness, centre_offsets, *box_outputs = outputs.split(self._output_widths, 2)
        proposals = Proposals(
            seeds,
            votes.view_as(seeds),
            clusters,
            objectness,
            clusters + centre_offsets,
            *box_outputs,
        )
        return proposals._replace(auxiliary=auxiliary.unflatten(0, seeds.shape[:2])), origins

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named scalar losses."""
        proposals, origins = self.propose_boxes(batch)
        boxes = _pad_target(batch, "boxes", 0)
        classes = _pad_target(batch, "classes", -1)
        centres = (boxes[..., :3] - origins) / self.length_unit
        sizes = boxes[..., 3:6] / self.length_unit
        scaled_boxes = torch.cat([centres, sizes, boxes[..., 6:]], 2).to(proposals.votes)
        compute_losses = compute_tuned_losses if self.tuned else compute_vote_losses
        return compute_losses(proposals, GroundTruth(scaled_boxes, classes.long()), self.sizes)

    @torch.no_grad()
    def detect(self, batch: Batch) -> list[Detections]:
        """Return each cloud's boxes after non-maximum suppression, on the CPU."""
        empty = Detections(torch.zeros(0, 7, dtype=torch.float64), torch.zeros(0, len(self.sizes)))
        if not len(batch.xyz):
            return [empty] * len(batch)
        proposals, origins = self.propose_boxes(batch)
        boxes = decode_boxes(proposals, self.sizes).double()
        boxes[..., :6] *= self.length_unit
        boxes[..., :3] += origins
        scores = proposals.objectness.softmax(2)[..., 1:] * proposals.classes.softmax(2)
        candidates = map(Detections, boxes.cpu(), scores.cpu())  # of the non-empty clouds
        return [
            self._filter_detections(next(candidates), xyz) if len(xyz) else empty
            for xyz in batch.xyz.cpu().split(batch.sizes)
        ]

    def _filter_detections(self, detections: Detections, xyz: Tensor) -> Detections:
        detections = detections.take(detections.scores.sum(1) > MIN_OBJECTNESS)
        point_counts = count_points_inside(xyz.double(), detections.boxes)
        detections = detections.take(point_counts >= MIN_BOX_POINTS)
        if self.tuned:
            detections = detections.fuse_boxes()
        return detections.apply_nms(self.nms_iou)


def _pad_target(batch: Batch, name: str, padding: int) -> Tensor:
    """Stack the non-empty clouds' target `name`.

    Each gets at least one row of `padding`, so that there is always a nearest box, if a masked one.
    """
    targets = [
        torch.cat([target, target.new_full((1, *target.shape[1:]), padding)])
        for target, point_count in zip(batch.split_target(name), batch.sizes)
        if point_count
    ]
    return pad_sequence(targets, batch_first=True, padding_value=padding)


def decode_boxes(proposals: Proposals, mean_sizes: Tensor) -> Tensor:
    """Return (clouds, proposals, 7) boxes, each from its most probable heading and size bins."""
    bin_count = proposals.heading_bins.shape[2]
    heading_bins = proposals.heading_bins.argmax(2, keepdim=True)
    half_bins = 2 * heading_bins + proposals.heading_residuals.gather(2, heading_bins)
    yaws = half_bins * (pi / bin_count) if bin_count > 1 else torch.zeros_like(half_bins)
    size_bins = proposals.size_bins.argmax(2)
    size_ratios = (1 + proposals.get_size_residual(size_bins)).clamp(min=MIN_SIZE_RATIO)
    sizes = mean_sizes[size_bins] * size_ratios
    return torch.cat([proposals.centres, sizes, (yaws + pi) % (2 * pi) - pi], 2)
