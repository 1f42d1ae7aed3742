import torch
from torch.utils.data import DataLoader

from surefoot._engine.loader import BatchSlots, Parked


class Numbered:
    """Every seventh batch is far larger than the first."""

    def __getitem__(self, step):
        rows = 100 if step % 7 == 6 else 10 - step % 3
        return {"bytes": torch.full((rows, 3), step, dtype=torch.uint8), "floats": torch.full((5,), step / 2)}


def test_batches_arrive_whole_and_outlive_their_slots():
    slots = BatchSlots(Numbered(), Numbered()[0], count=2 * 2 + 1)
    loader = DataLoader(slots, None, sampler=range(40), num_workers=2, multiprocessing_context="fork")
    arrived = [slots.collect(item, pinned=False) if isinstance(item, Parked) else item for item in loader]
    torch.testing.assert_close(arrived, [Numbered()[step] for step in range(40)], rtol=0, atol=0)
    assert [isinstance(slots[step], Parked) for step in (5, 6)] == [True, False]
