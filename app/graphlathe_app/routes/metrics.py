"""Questions about many jobs."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1/metrics", tags=["metrics"])
