# STUB
from sdpa_harness.results.runs import claim_folder as claimed
from sdpa_harness.results.runs import delete_own_files as clear
from sdpa_harness.results.runs import foreign_file_error as foreign_file
from sdpa_harness.results.runs import require_own_files as require_ours

__all__ = ["claimed", "clear", "foreign_file", "require_ours"]
