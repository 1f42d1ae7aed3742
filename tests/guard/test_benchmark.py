"""The guard's benchmark runs. Its times are not judged here."""

import pytest

from benchmarks import guard


def test_a_failed_row_loses_no_other(capsys, monkeypatch, tmp_path):
    (tmp_path / guard.SANITIZER).write_text("#!/bin/sh\necho Device not supported; exit 7\n")
    (tmp_path / guard.SANITIZER).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit):
        guard.main(["--device", "cpu", "--models", "LR-ASPP", "--modes", guard.SANITIZER, "deferred"])
    out, err = capsys.readouterr()
    deferred, sanitizer = (line.split(" | ") for line in out.splitlines() if "LR-ASPP" in line)
    assert deferred[1] == "deferred"
    assert float(deferred[4]) > 0, err
    assert sanitizer[1:3] == [guard.SANITIZER, "exit code 7 in stage build"]
    assert "Device not supported" in err
