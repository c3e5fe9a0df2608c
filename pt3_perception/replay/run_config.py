"""The inputs and options of one run."""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from pydantic import TypeAdapter

from pt3_perception import __version__
from pt3_perception.core.settings.pipeline import PipelineSettings


@dataclass(frozen=True)
class RunConfig:
    """The arguments of `pt3 run` for one recording."""

    input: Path
    output_directory: Path
    settings: PipelineSettings
    map_path: Path | None = None
    topic: str | None = None
    records_clouds: bool = True
    """Whether the output bag includes the labeled, ground and obstacle clouds."""
    truth: tuple[str, ...] = ()
    label_set: str | None = None
    imu: str | None = None
    odom: str | None = None
    """The motion topics: None selects one automatically, and `none` switches it off."""

    def compute_identity(self) -> str:
        """A hash of everything that determines the results. Only an equal one is resumed."""
        settings = self.settings.model_dump()
        setting_paths = [
            value
            for stage_settings in filter(None, settings.values())
            for name, value in stage_settings.items()
            if name in ("weights", "second_stage", "map") and value
        ]
        paths = filter(None, (self.input, self.map_path, *setting_paths))
        file_stats = [_list_file_stats(Path(path).expanduser()) for path in paths]
        topics = self.topic, self.imu, self.odom
        fields = __version__, settings, topics, self.records_clouds, file_stats
        return sha256(repr(fields).encode()).hexdigest()


def describe_settings(config: RunConfig) -> dict[str, object]:
    """Every setting and option of the run, as JSON values for `summary.json`."""
    adapter, excluded = TypeAdapter(dict[str, object]), {"input", "output_directory"}
    return dict(adapter.dump_python(vars(config), mode="json", exclude=excluded))


def _list_file_stats(path: Path) -> list[tuple[str, int, int]]:
    """Name, size and modification time of the file `path`, or of each file in that directory."""
    files = filter(Path.is_file, sorted(path.iterdir()) if path.is_dir() else [path])
    return [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
