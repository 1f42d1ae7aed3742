"""Writing what a call did into the history."""

from collections.abc import Sequence
from math import inf

from torch import AcceleratorError, Tensor
from torch.nn import Parameter

from surefoot._guard import gpu
from surefoot._guard.sites import Mark
from surefoot._guard.state import state
from surefoot._guard.trace import history
from surefoot._guard.trace.casts import sources_of_cast
from surefoot._guard.trace.history import Contents, History, How, Source, Write, has_infinity, has_nan
from surefoot._guard.trace.measuring import Span, fills_storage, measure, whole_storage
from surefoot._guard.trace.nans import Nans
from surefoot._guard.trace.notes import INT32_ELEMENTS, Notes
from surefoot._guard.trace.operators import Kind, Role

_MOST_BYTES_SURVEYED = 2**28  # A slice of a memory-mapped dataset must not read the whole file.
_MOVES = Role.MOVES

Input = tuple[Tensor, Contents]


class Recorder:
    def __init__(self) -> None:
        self.history = History()
        self.notes = Notes()
        self.nans = Nans(self.history, self.notes)
        self._step_of_trouble = -1

    @property
    def is_wary(self) -> bool:
        """Whether this optimizer step has met a NaN or an infinity."""
        return self._step_of_trouble == state.steps

    def spans(self, tensors: Sequence[Tensor]) -> Sequence[Span | None]:
        """Measuring must not fail a program that would have run, so only a GPU fault gets out."""
        if not gpu.is_capturing():
            try:
                return measure(tensors)
            except AcceleratorError:
                raise
            except RuntimeError:  # No memory for a copy, or a tensor that only pretends to have values.
                gpu.wait_for_everything(tensor.get_device() for tensor in tensors if tensor.is_cuda)
        return [None] * len(tensors)

    def inputs(self, op: str, mark: Mark, tensors: Sequence[Tensor]) -> list[Input]:
        return [
            (tensor, self.history.of(tensor) or self._first_sight(op, mark, tensor)) for tensor in tensors
        ]

    def unmeasured(self, write: Write, tensors: Sequence[Tensor]) -> None:
        """A value found in these later is put down to this write."""
        sources = (Source(write),)
        for tensor in tensors:
            self.history.record(tensor, write, sources)
            if tensor.numel() >= INT32_ELEMENTS:
                self.notes.size(write, tensor)

    def cast(self, write: Write, copy: Tensor, original: Input) -> bool:
        """Record a copy without measuring it, if that can be done."""
        tensor, contents = original
        sources = sources_of_cast(contents, (tensor.dtype, copy.dtype))
        if sources is None or copy.numel() >= INT32_ELEMENTS:
            return False
        self.history.put(copy, Contents(contents.born, write, sources))
        return True

    def ordinary(self, write: Write, tensor: Tensor, inputs: Sequence[Input]) -> bool:
        """A short way through `outputs` for a computation's only result, if there is nothing to note."""
        span = write.span
        if span is None or not -inf < span[0] <= span[1] < inf or tensor.numel() >= INT32_ELEMENTS:
            return False
        known = [contents for _, contents in inputs]
        if self.nans.unmasked:
            self.nans.passed(self._nans_taken([tensor], known, gives_nan=False), (), computed=True)
        self.history.record(tensor, write, (history.computed(write, known),))
        return True

    def outputs(
        self,
        kind: Kind,
        mark: Mark,
        outputs: Sequence[tuple[Tensor, Span | None]],
        inputs: Sequence[Input],
        changed: Sequence[Tensor],
        fillers: Sequence[object] = (),
    ) -> None:
        """`changed` are the inputs that the call may have written to, whose old values are gone."""
        known = [contents for _, contents in inputs]
        moves = kind.role is _MOVES
        entries: list[tuple[Tensor, Write, tuple[Source, ...], Source | None, Source | None]] = []
        given: list[Source] = []
        for tensor, span in outputs:
            write = Write(kind.name, mark, span)
            sources = history.moved(write, known, fillers) if moves else (history.computed(write, known),)
            nan = infinity = None
            if span is not None and not -inf < span[0] <= span[1] < inf:
                self._step_of_trouble = state.steps
                trouble = "nan" if has_nan(span) else "infinity"
                source = self._inherited(trouble, inputs, changed) or history.computed(write, known)
                nan, infinity = (source, None) if has_nan(span) else (None, source)
                if nan and inputs and not (entries and kind.has_workspace):
                    given.append(nan)
                    if isinstance(tensor, Parameter):
                        self.nans.harmed(nan)
            entries.append((tensor, write, sources, nan, infinity))
            moves = False
            if tensor.numel() >= INT32_ELEMENTS:
                self.notes.size(write, tensor)
        if given or self.nans.unmasked:
            taken = self._nans_taken([tensor for tensor, _ in outputs], known, gives_nan=bool(given))
            self.nans.passed(taken, given, computed=kind.role is not _MOVES)
        for entry in entries:  # Only now, because an output may be one of the inputs.
            contents = self.history.record(*entry)
            if kind.is_copy and known:
                contents.born = known[0].born

    def running_statistics(self, statistics: Sequence[Tensor], output: Tensor) -> None:
        """Batch norm keeps a NaN that it has met, and gives it out again in eval mode."""
        nan = getattr(self.history.of(output), "nan", None)
        for tensor, span in zip(statistics, self.spans(statistics), strict=True):
            if has_nan(span) and (contents := self.history.of(tensor)):
                contents.nan = contents.nan or nan
                if contents.nan:
                    self.nans.harmed(contents.nan)

    def _nans_taken(self, outputs: list[Tensor], inputs: list[Contents], *, gives_nan: bool) -> list[Source]:
        """Those that a call has masked or merged. A comparison or an `argmax` does neither."""
        if not any(tensor.is_floating_point() for tensor in outputs):
            return []
        taken = [contents.nan for contents in inputs]
        for tensor in outputs:
            overwritten = getattr(self.history.of(tensor), "nan", None)
            if overwritten and (gives_nan or not has_nan(self.spans([whole_storage(tensor)])[0])):
                taken.append(overwritten)
        return [source for source in taken if source]

    def _inherited(self, trouble: str, inputs: Sequence[Input], changed: Sequence[Tensor]) -> Source | None:
        """The maker of an input's NaN or infinity."""
        overwritten = {id(tensor.untyped_storage()) for tensor in changed}
        doubtful = []
        for tensor, contents in inputs:
            is_gone = id(tensor.untyped_storage()) in overwritten
            if getattr(contents, trouble) and (is_gone or fills_storage(tensor)):
                return getattr(contents, trouble)
            if not is_gone and tensor.is_floating_point():
                doubtful.append((tensor, contents))
        is_trouble = has_nan if trouble == "nan" else has_infinity
        for (_, contents), span in zip(doubtful, self.spans([pair[0] for pair in doubtful]), strict=True):
            contents.notice(span)
            if is_trouble(span):
                return getattr(contents, trouble)
        return None

    def _first_sight(self, op: str, mark: Mark, tensor: Tensor) -> Contents:
        span = None
        if 0 < tensor.untyped_storage().nbytes() <= _MOST_BYTES_SURVEYED and not tensor.is_quantized:
            (span,) = self.spans([whole_storage(tensor)])
        write = Write(op, mark, span, How.FOUND)
        source = Source(write)
        nan, infinity = (source if test(span) else None for test in (has_nan, has_infinity))
        return self.history.put(tensor, Contents(write, write, (source,), nan, infinity))
