from tests.cli.program import no_report, streets  # noqa: F401
