"""What every benchmark produces: rows of times, their means by group, and a JSON file of them."""

import dataclasses
import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm


@dataclass(frozen=True)
class Row:
    """Times are microseconds per call, errors are relative to float64, and None is not measured."""

    group: str
    name: str
    shape: str
    ours: float
    xla: float
    cublas: float | None = None
    floor: float | None = None
    ours_error: float | None = None
    xla_error: float | None = None
    workspace_bytes: int | None = None  # All the temporary memory of our compiled call.
    fell_back: bool = False
    wrong: bool = False

    @property
    def speedup(self) -> float:
        return self.xla / self.ours

    @property
    def marks(self) -> str:
        return " ".join(["FELL_BACK"] * self.fell_back + ["WRONG"] * self.wrong)

    def __str__(self) -> str:
        times = {"floor": self.floor, "cublas": self.cublas, "xla": self.xla, "ours": self.ours}
        columns = [" " * (len(label) + 9) if t is None else f"{label} {t:8.1f}" for label, t in times.items()]
        if self.floor is None and self.cublas is None:
            columns = columns[2:]
        columns.append(f"{self.speedup:5.2f}x")
        if self.ours_error is not None:
            columns.append(f"error {self.ours_error:.0e} (xla {self.xla_error:.0e})")
        return "  ".join([f"{self.name:18}", *columns, self.marks]).rstrip()


@dataclass(frozen=True)
class Summary:
    """One group's ratios: geometric means, but for the worst."""

    group: str
    shapes: int
    over_xla: float
    worst_over_xla: float
    over_best_peer: float | None  # The faster of XLA and cuBLAS, shape by shape.
    time_over_floor: float | None

    @classmethod
    def of(cls, rows: list[Row]) -> "Summary":
        mean = statistics.geometric_mean
        over_best = [min(row.xla, row.cublas or math.inf) / row.ours for row in rows]
        over_floor = [row.ours / row.floor for row in rows if row.floor]
        return cls(
            group=rows[0].group,
            shapes=len(rows),
            over_xla=mean(row.speedup for row in rows),
            worst_over_xla=min(row.speedup for row in rows),
            over_best_peer=mean(over_best) if any(row.cublas for row in rows) else None,
            time_over_floor=mean(over_floor) if over_floor else None,
        )

    def __str__(self) -> str:
        text = f"{self.group:18}  {self.over_xla:5.2f}x xla (worst {self.worst_over_xla:.2f}x)"
        if self.over_best_peer:
            text += f"  {self.over_best_peer:5.2f}x the better of xla and cublas"
        if self.time_over_floor:
            text += f"  time over floor {self.time_over_floor:.2f}"
        return text


@dataclass
class Results:
    device: str
    jax_version: str
    rows: list[Row] = field(default_factory=list)

    def groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups

    def summaries(self) -> list[Summary]:
        return [Summary.of(rows) for rows in self.groups().values()]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls(fields["device"], fields["jax_version"], [Row(**row) for row in fields["rows"]])

    def collect(self, rows: Iterable[Row], path: Path | None) -> int:
        """Prints and saves each row as it arrives, then prints the means. Returns the exit status."""
        print(f"{self.device}, jax {self.jax_version}, microseconds per call", flush=True)
        for row in rows:
            self.rows.append(row)
            with tqdm.external_write_mode():
                print(row, flush=True)
            if path:
                self.save(path)
        print("\nGeometric means", *self.summaries(), sep="\n")
        return int(any(row.wrong for row in self.rows))
