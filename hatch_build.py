"""Leaves ttnn out of an install where pip would find no wheel of it. No marker can ask for glibc's version."""

import platform
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

TTNN_GLIBC = (2, 34)


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        library, version = platform.libc_ver()
        fits = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= TTNN_GLIBC
        metadata["dependencies"] = [
            it for it in self.config["dependencies"] if fits or not it.startswith("ttnn")
        ]
