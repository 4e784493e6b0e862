"""Saves and evaluates while an accelerator goes on training."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """Does jobs in the order in which they come. Unless `enabled`, each is done at once, by the caller."""

    def __init__(self, enabled: bool) -> None:
        self.thread = ThreadPoolExecutor(1) if enabled else None
        self.jobs: list[Future] = []

    def start(self, job: Callable[[], None]) -> None:
        if self.thread:
            self.jobs.append(self.thread.submit(job))
        else:
            job()

    def wait(self) -> None:
        """Until every job is done. Raises what a job raised."""
        while self.jobs:
            self.jobs.pop(0).result()

    def poll(self) -> None:
        """Raises what a job raised, without waiting for any."""
        while self.jobs and self.jobs[0].done():
            self.jobs.pop(0).result()

    def finish(self, error_type: type | None, *_: object) -> None:
        """For an ExitStack. Only a request to stop does not wait."""
        if error_type is None or issubclass(error_type, Exception):
            self.wait()

    def close(self) -> None:
        if self.thread:
            self.thread.shutdown(cancel_futures=True)
