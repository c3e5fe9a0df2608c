"""The entry point: registers the subcommands, and turns errors into messages and exit statuses."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter
from rich.console import Console

from pt3_perception import __version__
from pt3_perception.cli.terminal import escape_output
from pt3_perception.core.errors import InputError, is_keyboard_interrupt
from pt3_perception.core.escaping import configure_logging
from pt3_perception.ops.cpu.allocator import retain_freed_memory

# name -> (module:function, help). A module is imported only when its command runs.
_COMMANDS = {
    "demo": ("demo:demo", "Run the whole pipeline on a simulated drive."),
    "inspect": ("inspect:inspect", "Print a sensor's properties and the faults in its data."),
    "run": ("run:run", "Replay a recording, or a directory of bags."),
    "map": ("map:make_map", "Build a loop-closed map of a recording."),
    "register": ("register:register", "Print the transform from one scan to another."),
    "eval": ("eval:evaluate", "Score a run, recorded topics, or the networks."),
    "compare": ("compare:compare", "Show what changed from one run to another."),
    "export": ("export:export", "Write a run as a recording for Rerun."),
    "classify": ("classify:classify", "Classify single objects."),
    "shapes": ("shapes:shapes", "Generate or upsample voxel shapes."),
    "train": ("train:train", "Train a network."),
    "simulate": ("simulate:simulate", "Simulate a drive, or data to train on."),
    "bench": ("bench:bench", "Time this package against other libraries."),
}
app = App(
    name="pt3",
    help="Labeled points, tracked boxes and a pose in a map, from any LiDAR.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
for order, (name, (target, summary)) in enumerate(_COMMANDS.items()):
    app.command(f"pt3_perception.cli.{target}", name=name, help=summary, sort_key=order)


def start() -> None:
    """The `pt3` script. Avoids full garbage collections, which take most of a second with torch."""
    retain_freed_memory()
    generation_0, generation_1, _ = gc.get_threshold()
    gc.set_threshold(generation_0, generation_1, 100)
    # Triton reports each of its objects that is not collected at exit as a leak.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    main()


def main(arguments: Sequence[str] | None = None) -> None:
    configure_logging()
    help_console = Console(file=sys.stdout)
    with escape_output():
        _run_command(arguments, help_console)


def _run_command(arguments: Sequence[str] | None, help_console: Console) -> None:
    error_console = Console(file=sys.stderr, color_system=None)
    try:
        app(arguments, console=help_console, error_console=error_console, exit_on_error=False)
    except CycloptsError:  # cyclopts has printed it
        sys.exit(2)
    except (InputError, OSError) as error:
        print(f"pt3: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemError as error:
        if not is_keyboard_interrupt(error):
            raise
        sys.exit(130)
