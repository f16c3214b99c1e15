"""Rank 0's record of an attempt, written in the background so that storage never holds up a step."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, Self

from elastic.encoding import escape_stray_bytes
from elastic.errors import DamagedRunError, ElasticError
from elastic.runs.formats import finite
from elastic.runs.progress import Copying, Notice, Progress, Straggler, write_progress
from elastic.runs.run import Run
from elastic.runs.segments import Row, Segment, list_segments, merge_segments, write_segment

log = logging.getLogger(__name__)

# Seconds between writes of the progress. Google Cloud Storage takes one write a second to a name.
_LOCAL_TICK, _OBJECT_TICK = 0.5, 2.0
_TICKS_PER_FLUSH = 4
# Eight segments of a size become one, until one holds this many flushes, which is hours of training.
_MERGE_WIDTH, _FULL_SEGMENT = 8, 4096
_RECENT_STEPS, _RECENT_NOTICES = 50, 100
_ATTEMPTS_TIDIED = 8
"""Attempts that died young have not tidied up after those before them."""


class Recorder:
    """Thread-safe. Only `flush` and `close` wait for storage."""

    def __init__(self, run: Run, attempt: int, start_step: int, total_steps: int) -> None:
        self._run = run
        self._folder = run.folder / "metrics"
        self._attempt = attempt
        self._progress = Progress(attempt=attempt, start_step=start_step, step=start_step, total=total_steps)
        self._notices: deque[Notice] = deque(maxlen=_RECENT_NOTICES)
        self._recent: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], maxlen=_RECENT_STEPS + 1)
        self._unwritten: list[Row] = []
        self._batch: list[Row] = []
        self._last_written: list[Row] = []
        """The lines of the newest step in storage, to which more may be added."""
        self._flushes = 0
        self._untidy_from = max(0, attempt - _ATTEMPTS_TIDIED)
        self._state_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="elastic-recorder", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def step(self, row: Row) -> None:
        """Add a step's row. A later row for the same step adds its fields; steps come in order."""
        row = finite(row)
        with self._state_lock:
            self._unwritten.append(row)
            progress = self._progress
            progress.step_seconds += row.get("seconds") or 0
            progress.eval_seconds += row.get("eval_seconds") or 0
            progress.save_seconds += row.get("save_seconds") or 0
            progress.eval_loss = row.get("eval_loss", progress.eval_loss)
            progress.eval_metrics = row.get("eval_metrics", progress.eval_metrics)
            progress.mfu = row.get("mfu", progress.mfu)
            progress.peak_memory_bytes = row.get("peak_memory_bytes", progress.peak_memory_bytes)
            progress.last_step_ended = time.time()
            if progress.training_began is None:
                spent = progress.step_seconds + progress.eval_seconds + progress.save_seconds
                progress.training_began = progress.last_step_ended - spent
            if row["step"] > progress.step:
                progress.step, progress.loss = row["step"], row.get("loss")
                progress.lr, progress.grad_norm = row.get("lr"), row.get("grad_norm")
                self._recent.append((time.monotonic(), self._recent[-1][1] + (row.get("tokens") or 0)))

    def unflushed(self) -> list[Row]:
        """Every line of each step that has a line which may not be in storage."""
        with self._state_lock:
            lines = [*self._batch, *self._unwritten]
            return [one for one in self._last_written if lines and one["step"] == lines[0]["step"]] + lines

    def carry_over(self, lines: Iterable[Row]) -> None:
        """Store what the attempt before left `unflushed`. Call it before the first step."""
        with self._state_lock:
            self._unwritten += lines

    def copying(self, copying: Copying) -> None:
        with self._state_lock:
            self._progress.copying = copying

    def stragglers(self, stragglers: list[Straggler]) -> None:
        with self._state_lock:
            self._progress.stragglers = stragglers

    def notice(self, text: str, level: Literal["info", "warning"] = "info") -> None:
        with self._state_lock:
            number = self._notices[-1].number + 1 if self._notices else 1
            self._notices.append(Notice(number=number, level=level, text=escape_stray_bytes(text)))

    def flush(self) -> None:
        """Make every row so far durable. If that fails, they are kept for the next flush."""
        with self._flush_lock:
            # A write that seemed to fail may have landed, so it is repeated with the very same rows.
            self._write_batch()
            with self._state_lock:
                self._batch, self._unwritten = self._unwritten, []
            self._write_batch()

    def close(self) -> None:
        """Raises nothing: rows that a checkpoint covers were flushed before it, and the rest are redone."""
        if self._closed.is_set():
            return
        self._closed.set()
        self._thread.join()
        try:
            self.flush()
            self._publish()
        except ElasticError as error:
            log.warning("the attempt's last rows were not recorded: %s", error)

    def _write_batch(self) -> None:
        if self._batch:
            number = self._flushes + 1
            write_segment(self._folder, Segment(self._attempt, number, number), self._batch)
            with self._state_lock:
                lines, newest = [*self._last_written, *self._batch], self._batch[-1]["step"]
                self._last_written = [line for line in lines if line["step"] == newest]
                self._flushes, self._batch = number, []

    def _keep_writing(self) -> None:
        tick = _LOCAL_TICK if self._folder.local_path else _OBJECT_TICK
        ticks, merged_at = 0, 0
        while True:
            ticks += 1
            try:
                self._publish()
                if ticks % _TICKS_PER_FLUSH == 0:
                    self.flush()
                if self._flushes >= merged_at + _MERGE_WIDTH:
                    merged_at = self._flushes
                    self.merge()
            except (ElasticError, FileNotFoundError) as error:
                log.info("metrics will be written later: %s", error)
            if self._closed.wait(tick):
                return

    def merge(self) -> None:
        """Keep the number of segments small: this attempt's by size, and what the last ones left."""
        if self._run.history().last_attempt > self._attempt:
            return
        listed = list_segments(self._folder, self._untidy_from)
        for attempt, segments in groupby(listed, key=lambda segment: segment.attempt):
            parts = _to_merge(list(segments), finished=attempt < self._attempt)
            if len(parts) > 1 and not self._closed.is_set():
                try:
                    merge_segments(self._folder, parts)
                except DamagedRunError as error:
                    log.info("%s", error)
        self._untidy_from = self._attempt

    def _publish(self) -> None:
        with self._state_lock:
            (began, tokens_before), (ended, tokens) = self._recent[0], self._recent[-1]
            update: dict[str, object] = {"notices": list(self._notices), "time": time.time()}
            update["flushes"] = self._flushes
            if ended > began:
                update["seconds_per_step"] = (ended - began) / (len(self._recent) - 1)
                update["tokens_per_second"] = (tokens - tokens_before) / (ended - began)
            progress = self._progress.model_copy(update=update)
        write_progress(self._run, progress)


def _to_merge(segments: list[Segment], finished: bool) -> list[Segment]:
    """Only segments that together far outweigh each one, so that a row is rewritten just a few times."""
    full = max((segment.last for segment in segments if segment.flushes >= _FULL_SEGMENT), default=0)
    small = [segment for segment in segments if segment.last > full]
    if finished:
        return small
    for start, oldest in enumerate(small):
        if small[-1].last - oldest.first + 1 >= _MERGE_WIDTH * oldest.flushes:
            return small[start:]
    return []
