"""Works with the attention calls that a model or a program makes on its own tensors.

`intercept` catches SDPA calls, `describe` turns one into a case, `module_names` tells which module made it, and
`live_check` compares it with the reference. The checks of whole models use these four too.

A capture starts in `recording`. `hooks` then pass each call to the `recorder`, which writes the `files`.
"""
