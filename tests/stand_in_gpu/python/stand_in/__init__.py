"""The arithmetic of the stand-in GPU, whose runtime launches nothing. docs/gpus.md says what it can show."""

import torch  # noqa: F401  Importing torch sets the stand-in up, which must come before any module here is used.
