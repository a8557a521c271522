"""Sources of labelled simulated scenes, and the choice of one that suits the user's scans."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from pointprime.data.scan import Scan
from pointprime.datasets.simulated.revolutions import find_spinning_sensor
from pointprime.datasets.simulated.sensor import LabelledScan, SpinningSensor
from pointprime.datasets.simulated.street.classes import POINT_FREQUENCIES
from pointprime.datasets.simulated.street.layout import simulate_street
from pointprime.settings import StrictModel


class SimulatedClass(NamedTuple):
    """A class of a source's scenes."""

    code: int  # in `LabelledScan.class_codes`
    name: str
    frequency: float  # of its points, relative to the other classes


class SceneSource(Protocol):
    """Generates scenes of one kind of data."""

    @property
    def classes(self) -> Sequence[SimulatedClass]:
        """Every class that a scene may contain."""

    def simulate_scan(self, rng: np.random.Generator) -> LabelledScan:
        """Return a scan of a new scene, which depends only on `rng`."""

    def describe_scenes(self) -> str:
        """Return a noun phrase for the log."""


class StreetSource(StrictModel):
    """Streets, as scanned by sensors that are similar to `sensor`."""

    scheme: ClassVar[str] = "semantickitti"  # that its class codes follow

    kind: Literal["street"] = "street"
    sensor: SpinningSensor

    @property
    def classes(self) -> list[SimulatedClass]:
        """The 19 classes of SemanticKITTI with its names, and `other-object`."""
        return [
            SimulatedClass(int(code), code.name.lower().replace("_", "-"), frequency)
            for code, frequency in POINT_FREQUENCIES.items()
        ]

    def simulate_scan(self, rng: np.random.Generator) -> LabelledScan:
        """Return one revolution in a new street."""
        return simulate_street(rng, self.sensor.perturb(rng))

    def describe_scenes(self) -> str:
        """Return a noun phrase with the sensor's parameters."""
        sensor = self.sensor
        return (
            f"streets, scanned by about {sensor.beam_count} beams and {sensor.column_count:,} "
            f"columns from a height of {sensor.height:g} m"
        )


class Simulation(StrictModel):
    """What a model's simulated head was trained on. It is saved in the model file."""

    source: StreetSource
    class_names: tuple[str, ...]  # of the head's outputs, in order

    @property
    def classes(self) -> list[SimulatedClass]:
        """The class of each of the head's outputs."""
        classes_by_name = {item.name: item for item in self.source.classes}
        return [classes_by_name[name] for name in self.class_names]


def find_scene_source(scans: Sequence[Scan]) -> StreetSource | None:
    """Return the source whose scenes resemble `scans`. There is none for rooms or airborne data."""
    sensor = find_spinning_sensor(scans)
    return StreetSource(sensor=sensor) if sensor else None
