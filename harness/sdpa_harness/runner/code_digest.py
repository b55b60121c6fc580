# STUB
from sdpa_harness.runner.code_tracking import _BINARIES, _SOURCES, _digest, _file_of, _neighbours, code_digest

__all__ = ["_BINARIES", "_SOURCES", "_digest", "_file_of", "_neighbours", "code_digest"]
