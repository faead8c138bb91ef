"""A run's records as TensorBoard's events.

These are bytes for `storage` to write. TensorboardX's own writers would reach a bucket through
another client, and lose a full disk's error in their thread.
"""

import struct
import time
from typing import Any

from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import masked_crc32c

from optax_mup._lab.train.folder import Record

_NOT_SHOWN = ("step", "norms", "seconds")
# Protobuf makes these classes as it loads, where a type checker cannot see them.
_events: Any = event_pb2
_summaries: Any = summary_pb2


def _framed(**fields: Any) -> bytes:
    event = _events.Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(event)), event)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def opening(done: int) -> bytes:
    """Tells TensorBoard to drop what earlier files hold of the steps after `done`."""
    start = _events.SessionLog(status=_events.SessionLog.START)
    return _framed(file_version="brain.Event:2") + _framed(step=done + 1, session_log=start)


def of_record(record: Record) -> bytes:
    scalars = {key: value for key, value in record.items() if key not in _NOT_SHOWN}
    scalars |= {f"ratio/{path}": n["norm"] / n["bound"] for path, n in record["norms"].items()}
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
    summary = _summaries.Summary(value=values)
    return _framed(step=record["step"], summary=summary)
