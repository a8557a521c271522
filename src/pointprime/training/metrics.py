"""A run's metrics: `metrics.jsonl`, and optionally TensorBoard's event files."""

import json
import secrets
from pathlib import Path
from typing import Any

from pointprime.distributed import is_main_process
from pointprime.errors import import_optional
from pointprime.storage.directory import OutputDirectory
from pointprime.training.run_directory import EVENTS_DIRECTORY, METRICS_FILE


class MetricsLogger:
    """Appends records to the logs in `directory`. Only rank 0 writes."""

    def __init__(self, directory: OutputDirectory, tensorboard: bool) -> None:
        self.text = ""  # the content of metrics.jsonl
        self._directory = directory
        self._tensorboard: Any = None
        if tensorboard:
            self._tensorboard = import_optional(
                "torch.utils.tensorboard", "tensorboard", "--tensorboard"
            )
        self._event_writer: Any = None
        self._event_suffix = f".{secrets.token_hex(4)}"  # tells this job's event file from others

    def start_log(self, text: str) -> None:
        """Reset the log to `text`, which holds the records up to the restored checkpoint."""
        self.text = text
        if not is_main_process():
            return
        # A crash may have truncated the last record, which must not stop a run from resuming.
        self._directory.rename_edited(METRICS_FILE)
        self._directory.write_bytes(METRICS_FILE, text.encode())
        if self._tensorboard:
            self._event_writer = self._tensorboard.SummaryWriter(
                self._directory.path / EVENTS_DIRECTORY, filename_suffix=self._event_suffix
            )

    def log_record(self, record: dict[str, Any]) -> None:
        """Append `record`, which has the key `step` and numbers for the others."""
        line = json.dumps(record) + "\n"
        self.text += line
        if not is_main_process():
            return
        self._directory.record_content(METRICS_FILE, self.text.encode())
        with (self._directory.path / METRICS_FILE).open("ab") as stream:
            stream.write(line.encode())
        if self._event_writer:
            for name in record.keys() - {"step"}:
                self._event_writer.add_scalar(name, record[name], record["step"])
            self._event_writer.flush()
            self._record_event_file()

    def close(self) -> None:
        """Close the event file, if there is one."""
        if self._event_writer:
            self._event_writer.close()
            self._record_event_file()

    def _record_event_file(self) -> None:
        for path in (self._directory.path / EVENTS_DIRECTORY).glob(f"*{self._event_suffix}"):
            self._directory.record_content(Path(EVENTS_DIRECTORY, path.name), path.read_bytes())
