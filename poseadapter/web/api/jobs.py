"""The job queue. A result is returned only in the response to its request, so no other client can receive it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from fastapi import Request

from poseadapter.web.http_errors import ApiError

MAX_JOBS = 16
SHUTDOWN_ERROR = HTTPStatus.SERVICE_UNAVAILABLE, "The server is stopping."


class Job:
    """One request's computation. The event loop awaits it, and a worker thread updates `progress`."""

    def __init__(self) -> None:
        self.running, self.progress = False, 0.0
        self.loop = asyncio.get_running_loop()
        self._cancelled = self.loop.create_future()

    def cancel(self, status: HTTPStatus = HTTPStatus.CONFLICT, message: str = "The job was cancelled.") -> None:
        if not self._cancelled.done():
            self._cancelled.set_result((status, message))

    def raise_if_cancelled(self) -> None:
        if self._cancelled.done():
            raise ApiError(*self._cancelled.result())

    async def wait[Result](self, future: Future[Result]) -> Result:
        """Return the result of `future`. Raise `ApiError` if the job is cancelled first."""
        async_future = asyncio.wrap_future(future)
        try:
            await asyncio.wait([async_future, self._cancelled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            async_future.cancel()  # prevents a pending task from starting
        self.raise_if_cancelled()
        return async_future.result()

    async def run[Result](self, executor: Executor, task: Callable[[Job], Result]) -> Result:
        """Submit `task` to `executor` and return its result."""

        def run_task() -> Result:
            self.raise_if_cancelled()
            self.running = True
            return task(self)

        return await self.wait(executor.submit(run_task))

    def create_step_callback(self, loop_count: int = 1) -> Callable[[Any, int, Any, dict[str, Any]], dict[str, Any]]:
        """Return a `callback_on_step_end` that tracks progress over `loop_count` loops and raises on cancellation."""

        def on_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            self.progress = min(1.0, self.progress + 1 / (loop_count * pipe.num_timesteps))
            self.raise_if_cancelled()
            return tensors

        return on_step


class JobQueue:
    """Waiting and running jobs, by name. Finished jobs are removed."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def get_job(self, name: str) -> Job:
        if name not in self._jobs:
            raise ApiError(HTTPStatus.NOT_FOUND, f'No job named "{name:.64}" is waiting or running.')
        return self._jobs[name]

    def cancel_all(self) -> None:
        """Cancel every job. This is the only method that may be called from outside the event loop."""
        for job in list(self._jobs.values()):
            job.loop.call_soon_threadsafe(job.cancel, *SHUTDOWN_ERROR)

    @asynccontextmanager
    async def register_job(self, request: Request, name: str | None) -> AsyncIterator[Job]:
        """Yield a new job that occupies one queue slot. It is cancelled if the client of `request` disconnects."""
        name = name or uuid.uuid4().hex
        if name in self._jobs:
            raise ApiError(HTTPStatus.CONFLICT, f'A job named "{name}" is in the queue already. Choose another name.')
        if len(self._jobs) >= MAX_JOBS:
            message = f"The queue is full: the limit is {MAX_JOBS} jobs. Retry when one has finished."
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message, {"Retry-After": "1"})
        job = self._jobs[name] = Job()

        async def cancel_on_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        disconnect_task = asyncio.create_task(cancel_on_disconnect())
        try:
            yield job
        finally:
            disconnect_task.cancel()
            job.cancel()
            del self._jobs[name]
