"""Things that compute attention. This module holds only their names, so that it loads without torch."""

BUILT_IN = {
    "math": "torch's unfused kernel",
    "cpu": "torch's fused CPU kernel",
    "efficient": "memory-efficient attention",
    "flash": "flash attention",
    "cudnn": "cuDNN attention",
    "default": "torch's own choice, which is what models get",
}
