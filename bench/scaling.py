"""The extended set: work that is measured at a base size and at ten times that size."""

from dataclasses import dataclass
from statistics import median
from typing import Callable, ContextManager, Iterator

from .environment import Environment, Measurement

HEADINGS = "Input,Work,Base size,Base,Ten times,Growth,Peak MB,Speed at ten times".split(",")


@dataclass
class Sample:
    """One measurement, and optionally that of a baseline that does the same work."""

    work: str
    value: float
    unit: str = "s"
    megabytes: float = 0
    baseline: float = 0
    baseline_name: str = ""


MeasureFunction = Callable[[Environment, int], Iterator[Sample]]


def measure_sample(
    environment: Environment,
    work: str,
    seconds: Measurement,
    baseline: float = 0,
    baseline_name: str = "",
) -> Sample:
    sample = Sample(work, 0, baseline=baseline, baseline_name=baseline_name)
    sample.megabytes = environment.measure_peak_megabytes(
        lambda: setattr(sample, "value", seconds())
    )
    return sample


@dataclass
class ScaledCase:
    measure: MeasureFunction
    name: str
    title: str
    size: int
    size_unit: str

    def measure_rows(
        self,
        create_environment: Callable[[str], ContextManager[Environment]],
        scale: float,
        runs: int,
    ) -> Iterator[list[str]]:
        size = max(1, round(self.size * scale))
        steps: dict[str, dict[int, list[Sample]]] = {}
        for multiplier in (1, 10) * runs:
            with create_environment(self.name) as environment:
                for sample in self.measure(environment, size * multiplier):
                    steps.setdefault(sample.work, {1: [], 10: []})[multiplier].append(sample)
        for work, by_size in steps.items():
            if all(by_size.values()):
                yield [
                    self.title,
                    work,
                    f"{size:,} {self.size_unit}",
                    *format_cells(*by_size.values()),
                ]


def format_cells(base_samples: list[Sample], tenfold_samples: list[Sample]) -> list[str]:
    small, large = (
        median(sample.value for sample in steps) for steps in (base_samples, tenfold_samples)
    )
    peaks = [max(sample.megabytes for sample in steps) for steps in (base_samples, tenfold_samples)]
    baseline, first = median(sample.baseline for sample in tenfold_samples), tenfold_samples[0]
    return [
        f"{small:,.3f} {first.unit}",
        f"{large:,.3f} {first.unit}",
        f"{large / small:.1f}×" if small else "",
        f"{peaks[0]:.0f}, {peaks[1]:.0f}" if peaks[0] else "",
        f"{baseline / large:.2f}× {first.baseline_name}" if baseline else "",
    ]


CASES: list[ScaledCase] = []


def scaled_case(
    title: str, size: int, size_unit: str, name: str = ""
) -> Callable[[MeasureFunction], None]:
    return lambda f: CASES.append(ScaledCase(f, name or f.__name__, title, size, size_unit))
