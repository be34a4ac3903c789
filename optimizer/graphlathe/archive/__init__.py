"""Validate, read and write .pt2 files. Only `reader` and `writer` import torch."""

from graphlathe.archive.validation import ArchiveInfo, ValueInfo, validate

__all__ = ["ArchiveInfo", "ValueInfo", "validate"]
