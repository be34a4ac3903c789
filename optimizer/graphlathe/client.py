"""The client of the REST API."""

import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote
from uuid import uuid4

import httpx

from graphlathe.errors import InvalidOptions, ServiceError
from graphlathe.options import Options
from graphlathe.report import Report
from graphlathe.resources import SINGLE_FILE_FORMATS, Job, Page, Problem, StoredFile, Upload, Worker
from graphlathe.support.aliases import Progress, StrPath
from graphlathe.support.files import check_output, replacing, sha256_of

_CHUNK = 2**20
_PIECE = 64 * _CHUNK  # Of an upload, in one request. Proxies often cap a request at 100 MB.
_PASSING = ("unreachable", "unavailable", "rate_limited", "upload_out_of_step")


@dataclass(frozen=True)
class RemoteResult:
    job: Job
    report: Report
    path: Path | None


class Client:
    """Talks to a Graphlathe service. `key` defaults to `GRAPHLATHE_API_KEY`.

    Once the service has answered, a call rides out `retry_seconds` of broken connections and
    restarts. Nothing is done twice by a retry, and transfers go on from where they broke.
    """

    def __init__(self, url: str, key: str | None = None, *, retry_seconds: float = 120) -> None:
        key = (key or os.environ.get("GRAPHLATHE_API_KEY", "")).strip()
        if not key:
            raise ServiceError("No key was given. Set GRAPHLATHE_API_KEY.", "unauthorized")
        if not (key.isascii() and key.isprintable()):
            raise ServiceError("The key holds characters that no key has.", "unauthorized")
        try:
            if not url.lower().startswith(("http://", "https://")):
                raise httpx.InvalidURL("it must start with http:// or https://")
            self._http = httpx.Client(
                base_url=f"{url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {key}"},
                # Completing an upload checks and stores the whole file.
                timeout=httpx.Timeout(60, connect=10, read=900),
            )
        except httpx.InvalidURL as error:
            raise InvalidOptions(f"The service's URL is not valid: {error}") from None
        self.url = url
        self._retry_seconds = retry_seconds
        self._answered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def optimize(
        self,
        path: StrPath,
        output: StrPath | None = None,
        *,
        inputs: StrPath | None = None,
        calibration: StrPath | None = None,
        model_name: str | None = None,
        tags: Sequence[str] = (),
        use_cache: bool = True,
        progress: Progress | None = None,
        **options: Any,
    ) -> RemoteResult:
        """Upload, submit, wait and download. Raises `ServiceError` unless the job succeeds."""
        Options.parse(options)
        if output:
            check_output(output, [path, inputs, calibration])
        job = self.submit(
            self.upload(path, progress).id,
            inputs_id=self.upload_inputs(inputs, progress).id if inputs else None,
            calibration_id=self.upload_inputs(calibration, progress).id if calibration else None,
            model_name=model_name,
            tags=tags,
            use_cache=use_cache,
            **options,
        )
        try:
            job = self.wait(job.id, progress)
        except KeyboardInterrupt:
            self._try_once("POST", f"/jobs/{job.id}/cancel")
            raise
        if job.status != "succeeded":
            error = job.error or Problem(code="cancelled", message="It was cancelled.")
            raise ServiceError(f"Job {job.id}: {error.message}", error.code)
        saved = self.download(job.id, output, progress) if output and job.result else None
        return RemoteResult(job, self.report(job.id), saved)

    def upload(self, path: StrPath, progress: Progress | None = None) -> StoredFile:
        """Send a .pt2 file."""
        return self._upload("/programs", Path(path), progress)

    def upload_inputs(self, path: StrPath, progress: Progress | None = None) -> StoredFile:
        """Send a file of inputs to verify or calibrate on."""
        return self._upload("/inputs", Path(path), progress)

    def submit(
        self,
        program_id: str,
        *,
        inputs_id: str | None = None,
        calibration_id: str | None = None,
        calibration: StrPath | None = None,
        model_name: str | None = None,
        tags: Sequence[str] = (),
        use_cache: bool = True,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Job:
        """Queue a job. `options` are the fields of `Options`. A `calibration` file is uploaded."""
        parsed = Options.parse(options)
        if calibration and calibration_id:
            raise InvalidOptions("Give `calibration` or `calibration_id`, not both.")
        if calibration:
            calibration_id = self.upload_inputs(calibration).id
        body = {
            "program_id": program_id,
            "inputs_id": inputs_id,
            "calibration_id": calibration_id,
            "model_name": model_name,
            "tags": [tags] if isinstance(tags, str) else list(tags),
            "use_cache": use_cache,
            "options": parsed.model_dump(mode="json", exclude_unset=True),
        }
        headers = {"Idempotency-Key": idempotency_key or uuid4().hex}
        return Job.model_validate(self._json("POST", "/jobs", json=_given(body), headers=headers))

    def job(self, job_id: str, wait: float = 0) -> Job:
        """The job as it is now, or as soon as it finishes within `wait` seconds."""
        return Job.model_validate(self._json("GET", _job_path(job_id), params={"wait": wait}))

    def wait(
        self, job_id: str, progress: Progress | None = None, timeout: float = float("inf")
    ) -> Job:
        """The job once it has finished, in whatever way."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            job = self.job(job_id, wait=min(0.5 if progress else 30, left))
            if progress:
                progress(job.waiting_for or job.stage or job.status, job.progress)
            if job.finished:
                return job
            if not left:
                raise ServiceError(f"Job {job.id} is still {job.status}.", "timeout")

    def jobs(self, **filters: str | None) -> Iterator[Job]:
        """Every job, newest first. Filters: `status`, `model_name`, `tag`, `program_id`."""
        query = _given(filters)
        while True:
            page = Page[Job].model_validate(self._json("GET", "/jobs", params=query))
            yield from page.items
            if page.next is None:
                return
            query["cursor"] = page.next

    def report(self, job_id: str) -> Report:
        return Report.model_validate(self._json("GET", f"{_job_path(job_id)}/report"))

    def log(self, job_id: str) -> str:
        return self._call("GET", f"{_job_path(job_id)}/log").text

    def cancel(self, job_id: str) -> Job:
        return Job.model_validate(self._json("POST", f"{_job_path(job_id)}/cancel"))

    def delete(self, job_id: str) -> None:
        """Remove a finished job, with its result, log and metrics."""
        self._call("DELETE", _job_path(job_id))

    def workers(self) -> list[Worker]:
        return [Worker.model_validate(item) for item in self._json("GET", "/workers")]

    def metrics(self, name: str, **query: Any) -> Any:
        """The JSON, or the CSV text, of `/v1/metrics/NAME`."""
        response = self._call("GET", f"/metrics/{quote(name)}", params=_given(query))
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if is_json else response.text

    def download(self, job_id: str, output: StrPath, progress: Progress | None = None) -> Path:
        """Save the result, a file or a bundle's folder. `output` changes only if all is well."""
        job, output = self.job(job_id), Path(output)
        if job.result is None:
            self._call("GET", f"{_job_path(job_id)}/result")  # Its refusal says why.
            return self.download(job_id, output, progress)
        with replacing(output) as draft:
            if job.result.format in SINGLE_FILE_FORMATS:
                with draft.open("wb") as file:
                    self._receive(job, file, progress)
            else:
                with tempfile.TemporaryFile(dir=draft.parent) as file:
                    self._receive(job, file, progress)
                    _unpack(file, draft)
        return output

    def _receive(self, job: Job, file: IO[bytes], progress: Progress | None) -> None:
        result, digest = job.result, hashlib.sha256()
        assert result is not None

        def rest() -> None:
            if (start := file.tell()) >= result.size:
                return
            headers = {"Range": f"bytes={start}-"} if start else {}
            with self._send("GET", f"/jobs/{job.id}/result", headers=headers) as response:
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
                    if progress:
                        progress("downloading", file.tell() / result.size)

        self._retrying(rest, file.tell)
        if digest.hexdigest() != result.sha256:
            raise ServiceError("The download does not match its checksum.", "checksum_mismatch")

    def _upload(self, collection: str, path: Path, progress: Progress | None) -> StoredFile:
        with path.open("rb") as file, ThreadPoolExecutor(1) as background:
            size = os.fstat(file.fileno()).st_size
            upload = Upload.model_validate(self._json("POST", "/uploads", json={"size": size}))
            address = f"/uploads/{upload.id}"
            checksum = background.submit(sha256_of, path)

            def piece() -> Iterator[bytes]:
                file.seek(upload.offset)
                while file.tell() < upload.offset + _PIECE and (chunk := file.read(_CHUNK)):
                    yield chunk
                    if progress:
                        progress("uploading", file.tell() / size)

            def rest() -> None:
                upload.offset = self._json("GET", address)["offset"]
                while upload.offset < os.fstat(file.fileno()).st_size:
                    headers = {"Upload-Offset": str(upload.offset)}
                    with self._send("PATCH", address, content=piece(), headers=headers) as response:
                        upload.offset = int(response.headers["Upload-Offset"])

            try:
                self._retrying(rest, lambda: upload.offset)
            except BaseException:
                self._try_once("DELETE", address)
                raise
            name = "".join(char if char.isprintable() else "_" for char in path.name)
            query = {"upload_id": upload.id, "sha256": checksum.result(), "name": name}
        return StoredFile.model_validate(self._json("POST", collection, params=query))

    def _try_once(self, method: str, path: str) -> None:
        with suppress(ServiceError), self._send(method, path, timeout=5):
            pass

    def _json(self, method: str, path: str, **request: Any) -> Any:
        try:
            return self._call(method, path, **request).json()
        except ValueError:
            raise ServiceError(f"{self.url} does not answer as Graphlathe does.") from None

    def _call(self, method: str, path: str, **request: Any) -> httpx.Response:
        def once() -> httpx.Response:
            with self._send(method, path, **request) as response:
                response.read()
                return response

        return self._retrying(once)

    def _retrying[T](self, attempt: Callable[[], T], position: Callable[[], int] = int) -> T:
        """Repeat `attempt` through passing failures. Time runs anew whenever `position` moves."""
        deadline, reached, pause = 0.0, -1, 0.0
        while True:
            try:
                return attempt()
            except ServiceError as error:
                if position() > reached:
                    reached, pause = position(), 0.1
                    deadline = time.monotonic() + self._retry_seconds
                if error.code not in _PASSING or not self._answered or time.monotonic() >= deadline:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, 3)

    @contextmanager
    def _send(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                self._answered = True
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            raise ServiceError(f"Cannot reach {self.url}: {error}", "unreachable") from error


def _job_path(job_id: str) -> str:
    if not job_id.strip("."):
        raise ServiceError("There is no such job.", "not_found", 404)
    return f"/jobs/{quote(job_id, safe='')}"


def _given(query: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def _refusal(response: httpx.Response) -> ServiceError:
    response.read()
    status = response.status_code
    try:
        problem = Problem.model_validate(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        # Not ours, so a proxy answered, or the URL is another service's.
        code = "unavailable" if status in (502, 503, 504) else "service_error"
        return ServiceError(f"{response.url} answered with HTTP {status}.", code, status)
    return ServiceError(problem.message, problem.code, status)


def _unpack(file: IO[bytes], folder: Path) -> None:
    """Bundles are zipped without compression, so what they unpack to is bounded by their size."""
    size = file.tell()
    try:
        with zipfile.ZipFile(file) as bundle:
            if sum(entry.file_size for entry in bundle.infolist()) > size:
                raise zipfile.BadZipFile("it unpacks to more than its size")
            for name in bundle.namelist():
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    raise zipfile.BadZipFile(f"{name!r} points outside it")
            bundle.extractall(folder)
    except zipfile.BadZipFile as error:
        raise ServiceError(f"The bundle cannot be unpacked: {error}", "bad_bundle") from None
