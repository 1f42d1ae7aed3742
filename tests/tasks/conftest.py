from tests.cli.program import no_report, streets  # noqa: F401
from tests.data.points.fixtures import copy_of, disk, sequences, windows, yards  # noqa: F401
from tests.tasks.detection import boxed_harbours  # noqa: F401
from tests.tasks.lidar import scans  # noqa: F401
from tests.tasks.rotated import harbours  # noqa: F401
