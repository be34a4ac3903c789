"""Programs and inputs: uploading them, at once or in pieces, and managing them."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from graphlathe import archive
from graphlathe.errors import GraphlatheError
from graphlathe.resources import Label, Page, StoredFile, Upload
from graphlathe.support.files import sha256_of
from graphlathe_app import downloads, uploads
from graphlathe_app.auth import Caller, CurrentService
from graphlathe_app.error_responses import documented
from graphlathe_app.errors import (
    ChecksumMismatch,
    Conflict,
    InvalidRequest,
    NotFound,
    OutOfStep,
    OverQuota,
    StorageFull,
    TooLarge,
    Unavailable,
)
from graphlathe_app.routes.parameters import Cursor, Limit
from graphlathe_app.service import Service
from graphlathe_app.store import files
from graphlathe_app.store.database import new_id

_BINARY = {"type": "string", "format": "binary"}
_RAW = {"application/octet-stream": {"schema": _BINARY}}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}}}
_UPLOAD_REFUSALS = documented(OutOfStep, TooLarge, StorageFull)

# A large graph takes memory to parse, so only a few are checked at a time.
_validating = threading.Semaphore(2)


def _accept(
    service: Service, project_id: str, path: Path, sha256: str, expected: str | None, **row: Any
) -> StoredFile:
    if expected and expected.lower() != sha256:
        raise ChecksumMismatch(f"The file arrived with the SHA-256 {sha256}, not the one given.")
    if row["kind"] == "program":
        with _validating:
            row["info"] = archive.validate(path, service.settings.limits).model_dump(mode="json")
    elif not path.stat().st_size:
        raise InvalidRequest("The file of inputs is empty.")
    return files.add(service, project_id, path, sha256, **row)


def _complete(service: Service, project_id: str, expected: str | None, **row: Any) -> StoredFile:
    # The file takes the upload's id, so a client that missed the answer can ask again.
    with suppress(NotFound):
        return files.describe(files.get(service.engine, project_id, row["kind"], row["id"]))
    path = uploads.location(service.settings, project_id, row["id"])
    with uploads.held(path):
        try:
            stored = _accept(service, project_id, path, sha256_of(path), expected, **row)
        except (Unavailable, StorageFull, OverQuota):
            raise
        except GraphlatheError:
            path.unlink()
            raise
        path.unlink()
        return stored


def collection(kind: files.Kind, plural: str) -> APIRouter:
    """The routes of one kind of file."""
    router = APIRouter(prefix=f"/v1/{plural}", tags=[plural])

    @router.post(
        "",
        status_code=201,
        name=f"upload_{kind}",
        responses=_UPLOAD_REFUSALS,
        openapi_extra={"requestBody": {"content": _RAW | _FORM}},
    )
    async def create(
        request: Request,
        caller: Caller,
        service: CurrentService,
        name: Annotated[Label | None, Query(description="The file's name.")] = None,
        sha256: Annotated[
            str | None, Query(pattern="^[0-9a-fA-F]{64}$", description="Refuse other content.")
        ] = None,
        upload_id: Annotated[
            Label | None, Query(description="Take the bytes of this upload instead of a body.")
        ] = None,
    ) -> StoredFile:
        """Send the file as the body or in a multipart form, or complete an upload in pieces."""
        project_id, settings = caller.project_id, service.settings
        if upload_id:
            return await run_in_threadpool(
                _complete, service, project_id, sha256, id=upload_id, kind=kind, name=name
            )
        allowance = await run_in_threadpool(uploads.Allowance, service, project_id)
        with uploads.whole(settings, project_id) as path:
            with path.open("wb") as file:
                found, form_name = await uploads.receive(request, allowance, file)
            name = name or "".join(filter(str.isprintable, form_name or ""))[-255:] or None
            return await run_in_threadpool(
                _accept, service, project_id, path, found, sha256, id=new_id(), kind=kind, name=name
            )

    @router.get("", name=f"list_{plural}")
    def listing(
        caller: Caller, service: CurrentService, cursor: Cursor = None, limit: Limit = 50
    ) -> Page[StoredFile]:
        return files.listing(service.engine, caller.project_id, kind, cursor, limit)

    @router.get("/{file_id}", name=f"get_{kind}")
    def get(file_id: str, caller: Caller, service: CurrentService) -> StoredFile:
        return files.describe(files.get(service.engine, caller.project_id, kind, file_id))

    @router.get(
        "/{file_id}/content",
        name=f"download_{kind}",
        response_class=Response,
        responses=downloads.RESPONSES,
    )
    def content(
        file_id: str, request: Request, caller: Caller, service: CurrentService
    ) -> Response:
        row = files.get(service.engine, caller.project_id, kind, file_id)
        return downloads.send(request, service.artifacts, row.blob, row.size, row.name or row.id)

    @router.delete(
        "/{file_id}", status_code=204, name=f"delete_{kind}", responses=documented(Conflict)
    )
    def delete(file_id: str, caller: Caller, service: CurrentService) -> None:
        """Refused while a queued or running job needs the file. Finished jobs are kept."""
        files.remove(service.engine, caller.project_id, kind, file_id)

    return router


router = APIRouter(prefix="/v1/uploads", tags=["uploads"])


class UploadRequest(BaseModel):
    size: int = Field(0, ge=0, description="Give it to have too large a file refused at once.")


@router.post("", status_code=201, responses=documented(TooLarge, StorageFull))
def begin_upload(body: UploadRequest, caller: Caller, service: CurrentService) -> Upload:
    """Start an upload that can resume. Complete it with `POST /v1/programs?upload_id=`."""
    uploads.Allowance(service, caller.project_id).require(body.size, body.size)
    return Upload(id=uploads.begin(service.settings, caller.project_id), offset=0)


@router.get("")
def list_uploads(caller: Caller, service: CurrentService) -> list[Upload]:
    """The uploads in pieces that were neither completed nor given up."""
    return uploads.resumable(service.settings, caller.project_id)


@router.get("/{upload_id}")
def get_upload(upload_id: str, caller: Caller, service: CurrentService) -> Upload:
    """Where to go on from, after a broken connection."""
    path = uploads.location(service.settings, caller.project_id, upload_id)
    try:
        return Upload(id=upload_id, offset=path.stat().st_size)
    except FileNotFoundError:
        raise NotFound(uploads.NO_SUCH_UPLOAD) from None


@router.patch(
    "/{upload_id}", responses=_UPLOAD_REFUSALS, openapi_extra={"requestBody": {"content": _RAW}}
)
async def append_to_upload(
    upload_id: str,
    upload_offset: Annotated[int, Header(ge=0, description="Where the body belongs.")],
    request: Request,
    response: Response,
    caller: Caller,
    service: CurrentService,
) -> Upload:
    path = uploads.location(service.settings, caller.project_id, upload_id)
    with uploads.held(path) as file:
        if upload_offset != file.tell():
            raise OutOfStep(f"The upload is at offset {file.tell()}.")
        allowance = await run_in_threadpool(uploads.Allowance, service, caller.project_id, path)
        await uploads.append(request, allowance, file)
        response.headers["Upload-Offset"] = str(file.tell())
        return Upload(id=upload_id, offset=file.tell())


@router.delete("/{upload_id}", status_code=204, responses=documented(OutOfStep))
def abandon_upload(upload_id: str, caller: Caller, service: CurrentService) -> None:
    path = uploads.location(service.settings, caller.project_id, upload_id)
    with uploads.held(path):
        path.unlink()
