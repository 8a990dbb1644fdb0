"""The results of one call's host Ops, which a rerun of that call replays.

A call may run several programs, for example after a capacity overflow. Each run is valid up
to its first failure, and the host evaluates no Op after that. So the evaluations of one run
are a prefix of those of the next::

    run 1:  read() -> a    read() -> b    overflow
    run 2:  replay a       replay b       read() -> c

Records are matched by node and evaluation index. Matching by input values would fail where two
programs round differently.
"""

import pickle
import shutil
import tempfile
from collections import Counter, defaultdict
from itertools import count
from typing import IO, NamedTuple

from pytensor.graph.basic import Apply
from pytensor.link.jax.cost_model.lowering import (
    MAX_RECORDED_BYTES,
    RECORD_OVERHEAD_BYTES,
)
from pytensor.link.jax.lowering.host_callback.callback import Arrays
from pytensor.link.jax.lowering.host_callback.kernel import HostKernel


#: The call ID of a run that is never repeated, whose evaluations need no record.
UNRECORDED = 0

_call_ids = count(UNRECORDED + 1)
_open_logs: dict[int, "EvaluationLog"] = {}


class _Record(NamedTuple):
    """One evaluation, whose `result` is its outputs, its exception or an offset in a file."""

    input_shapes: list[tuple[int, ...]]
    input_digest: bytes | None
    result: Arrays | BaseException | int


class EvaluationLog:
    """The evaluations of one call. A program finds it by `call_id`, until it is closed.

    Attributes
    ----------
    call_id
        `UNRECORDED` until `start_run` has opened the log.
    can_rerun
        Whether every evaluation so far has a record.
    """

    # Most calls have no host Op, and never open their log.
    call_id, can_rerun, _compares_digests = UNRECORDED, True, False

    def _open_log(self) -> None:
        self.call_id = next(_call_ids)
        self._records: defaultdict[Apply, dict[int, _Record]] = defaultdict(dict)
        self._next_index: Counter[Apply] = Counter()
        self._memory_bytes = self._max_file_bytes = 0
        self._spill_file: IO[bytes] | None = None
        _open_logs[self.call_id] = self

    def close(self) -> None:
        if _open_logs.pop(self.call_id, None):
            self._records.clear()
            if self._spill_file is not None:
                self._spill_file.close()

    def start_run(self, *, may_spill: bool, may_restart: bool) -> int:
        """Rewind to the first evaluation, and return the `call_id`.

        Parameters
        ----------
        may_spill
            Whether records beyond `MAX_RECORDED_BYTES` go to a temporary file.
        may_restart
            Whether to keep the digests that `require_equal_inputs` needs.
        """
        if self.call_id == UNRECORDED:
            self._open_log()
        self._may_spill, self._may_restart = may_spill, may_restart
        self.rewind_records()
        return self.call_id

    def rewind_records(self) -> None:
        """Rewind to the first evaluation, or raise if one of them has no record."""
        if not self.can_rerun:
            raise RuntimeError(
                "The call must run again, but the outputs of its host Ops exceed the "
                f"{self._memory_bytes + self._max_file_bytes:,} bytes available to "
                "record them. No shared variable has changed."
            )
        self._next_index.clear()

    def require_equal_inputs(self) -> None:
        """Replay a record only for equal inputs from now on, as shared values have changed."""
        self._compares_digests = True

    def evaluate_kernel(self, kernel: HostKernel, inputs: Arrays) -> Arrays:
        """Return ``kernel(inputs)``, or the result of this evaluation in an earlier run."""
        records, index = self._records[kernel.source], self._next_index[kernel.source]
        self._next_index[kernel.source] += 1
        shapes = [array.shape for array in inputs]
        digest = kernel.compute_digest(inputs) if self._may_restart else None

        record = records.get(index)
        if record is not None and record.input_shapes == shapes:
            if not self._compares_digests or record.input_digest == digest:
                return self._load_result(record)
        try:
            outputs = kernel(inputs)
        except BaseException as error:
            records[index] = _Record(shapes, digest, error)
            raise
        if self.can_rerun and (result := self._store_outputs(outputs)) is not None:
            records[index] = _Record(shapes, digest, result)
        else:
            self.can_rerun = False
        return outputs

    def _store_outputs(self, outputs: Arrays) -> Arrays | int | None:
        """Return a copy of `outputs`, their offset in the file, or None if they do not fit."""
        size = RECORD_OVERHEAD_BYTES + sum(array.nbytes for array in outputs)
        if self._memory_bytes + size <= MAX_RECORDED_BYTES:
            self._memory_bytes += size
            # An Op may reuse its output buffers.
            return [array.copy() for array in outputs]
        if not self._may_spill:
            return None
        if self._spill_file is None:
            self._spill_file = tempfile.TemporaryFile()
            self._max_file_bytes = shutil.disk_usage(tempfile.gettempdir()).free // 2
        offset = self._spill_file.seek(0, 2)
        if offset + size > self._max_file_bytes:
            return None
        pickle.dump(outputs, self._spill_file, pickle.HIGHEST_PROTOCOL)
        return offset

    def _load_result(self, record: _Record) -> Arrays:
        if isinstance(record.result, BaseException):
            raise record.result
        if not isinstance(record.result, int):
            return record.result
        assert self._spill_file is not None
        self._spill_file.seek(record.result)
        return pickle.load(self._spill_file)


def get_evaluation_log(call_id: int) -> EvaluationLog:
    """Return the log of `call_id`, or raise to end a run whose call was interrupted."""
    if (log := _open_logs.get(call_id)) is None:
        raise RuntimeError(f"Call {call_id} has ended, so its host Ops cannot run")
    return log


def evaluate_once(kernel: HostKernel, inputs: Arrays, call_id: int) -> Arrays:
    """Return ``kernel(inputs)``, through the log of `call_id` unless that is `UNRECORDED`."""
    if call_id == UNRECORDED:
        return kernel(inputs)
    return get_evaluation_log(call_id).evaluate_kernel(kernel, inputs)
