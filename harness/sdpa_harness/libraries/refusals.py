"""Recognises the errors with which a library rejects an unsupported call. Few libraries offer a way to ask beforehand.

Each phrase is quoted from one check in a library's source. General words such as "not supported" do not count, because
a driver's or a compiler's errors have them too. A refusal that is missing here is reported as an error, never hidden.
"""

import contextlib
from collections.abc import Iterator

PHRASES = {
    # These are from FlashAttention 2 and 3, their CK builds, and the copies in torch and aiter.
    "flash-attn": (
        "only supports head dimension at most",
        "head_size should be a multiple of",
        "must have a head_size that is a multiple of 8",
        "Input tensor must have contiguous last dimension",
        "Paged KV cache block size must be divisible by",
        "Softcapping does not support dropout",
        "FlashAttention only support",  # A dtype or a generation of GPUs follows.
        "This flash attention build does not support",
        "Flash-Attention was built with backward disabled",
    ),
    "flash-attn-4": (
        "head_dim and head_dim_v must be between",
        "Unsupported compute capability",
        "with head_dim=256 does not support",
        "Learnable sink backward is supported on",
    ),
    "sageattention": (
        "Unsupported head_dim",
        "Unsupported CUDA architecture",
        "Last dim of qkv must be contiguous",
        "Input tensors must be in dtype of",
        " kernel is not available. ",
    ),
    "diffusers": (
        "`attn_mask` is not supported for",
        "Attention mask must be of type bool",
        "Attention mask must be either None, a BlockMask, or a 2D/4D tensor",
        "Only 2D and 4D attention masks are supported",
    ),
    "transformers": (
        "does not support `dropout`",
        "does not support `softcap`",
        "Attention sinks cannot be run on CPU",
    ),
    "nested": ("No viable backend", "No available kernel", "Nested tensors for query / key are not supported"),
    "varlen": (
        "varlen_attn() got an unexpected keyword",  # The release is too old.
        "seqused_k must be nullopt",  # ROCm says these two.
        "block_table_ must be nullopt",
        "Varseqlen path is not implemented yet",  # XPU says these two.
        "not supported on XPU",
    ),
    "flex": (
        "FlexAttention is only supported on",
        "NotImplementedError",  # torch.compile wraps NotImplementedError in an error of its own.
    ),
    "onnxruntime": ("is not supported yet in Attention op",),
    "jax": (
        "cuDNN is not detected",
        "Unsupported dtype for inputs",
        "cuDNN doesn't support right window",
        "Bias must have same seq length as QKV",
        "must be a multiple of block_",
        "must be divided into the same number of blocks",
        "should be divisible by block_",
        "should be smaller or equal to",
        "Shared memory size limit exceeded",  # A Pallas kernel's default blocks are too large for this GPU.
        "Triton support is only enabled for",
    ),
}
# The attention functions that diffusers and transformers register can call these libraries.
BEHIND_REGISTRIES = ("flash-attn", "flash-attn-4", "sageattention", "flex")


def reason_in(error: Exception, *sources: str) -> str | None:
    """Returns the line of the error's message that refuses the call, or None for any other error."""
    known = [phrase for source in sources for phrase in PHRASES[source]]
    return next((line for line in str(error).splitlines() if any(phrase in line for phrase in known)), None)


@contextlib.contextmanager
def declining(*sources: str) -> Iterator[None]:
    """Turns a refusal by one of these sources into NotImplementedError, and lets any other error through."""
    try:
        yield
    except Exception as error:
        if reason := reason_in(error, *sources):
            raise NotImplementedError(reason) from None
        raise
