"""The fault records of one device, and reading them without draining its queue."""

from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.faults import PIECES, WORDS, Fault, decode
from surefoot._runtime.internals import raw_stream


class Table:
    """Records that are handed out in turn. `touch` must follow any work that writes to one."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.records = torch.zeros(size, WORDS, dtype=torch.int64, device=device)
        self._rows: list[Tensor] = []
        self._streams: dict[int, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}
        self._touched: set[torch.cuda.Event] = set()
        self._reader: Any = None
        if device.type == "cuda":
            self._reader = torch.cuda.Stream(device, priority=-1)
            self._settle()

    def row(self, index: int) -> Tensor:
        while len(self._rows) <= index:
            with torch.inference_mode(False):
                self._rows.append(self.records[len(self._rows)])
        return self._rows[index]

    def touch(self) -> None:
        if self._reader is None:
            return
        handle = raw_stream(self.device.index)
        if handle not in self._streams:
            self._streams[handle] = (torch.cuda.current_stream(self.device), torch.cuda.Event())
        stream, event = self._streams[handle]
        event.record(stream)
        self._touched.add(event)

    def take_faults(self, used: int) -> dict[int, Fault]:
        """The faults in the first `used` records, which are left clean.

        It waits for the last check and not for the kernels queued after it, so the GPU stays busy meanwhile.
        """
        words = self.records[:used]
        if self._reader is not None:
            with torch.cuda.stream(self._reader):
                while self._touched:
                    self._reader.wait_event(self._touched.pop())
                words = words.to("cpu", non_blocking=True)
                self._reader.record_event().synchronize()
        rows = words.numpy()
        faults = {int(row): decode(rows[row].tolist()) for row in rows[:, PIECES].nonzero()[0]}
        if faults:
            self.records.zero_()
            self._settle()
        return {row: fault for row, fault in faults.items() if fault}

    def _settle(self) -> None:
        """Any stream may write next, so the zeros must be there first."""
        if self._reader is not None:
            torch.cuda.current_stream(self.device).synchronize()
