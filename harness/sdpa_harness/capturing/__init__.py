"""Works with the attention calls that a model or a program makes on its own tensors.

`intercept` catches each SDPA call, `describe` turns it into a test case, `module_names` tells which nn.Module made it,
and `live_check` compares its results with the float64 reference. The checks of whole models use these four too.

A capture (a file of a program's calls) starts in `recording`, or for the command in `program`. `hooks`, which
`dispatch` puts in place, pass calls to `recorder`. `writer` chooses what is kept, and `files` writes it.
"""
