"""Holds the help for the options that the command line and pytest share."""

HELP = {
    "suite": "One that `list suites` shows, a .toml file, a file from `capture`, or module:name. Default: smoke.",
    "values": "For a file from `capture`: real or generated. Default: the real ones where it has them.",
    "case": "A case id, or the name of a case in the suite `regressions`, to run instead of a suite. Repeatable.",
    "model": "Your own model: a function that takes a device and returns (model, inputs). Repeatable.",
    "patch": "Your own workaround: a function that is called with the model. Repeatable.",
    "backend": "One that `list backends` shows, or module:function. Repeatable. Default: all that suit the suite.",
    "guard": "A workaround to try: built-in, module:function, several joined by +, all or none. Repeatable.",
    "device": "cpu, cuda, cuda:N or another torch device. Default: the accelerator if there is one.",
    "require": "Exit with 2 unless this backend really runs a case. Repeatable.",
    "gate": "Base the exit code only on the results with this guard or patch applied.",
    "baseline": "Results to compare with: a file, folder or run, or none. Default: this platform's, in baselines/.",
    "base": "A git commit, such as origin/main. The report says what is excused here that was not excused there.",
    "known-issues": "A TOML file of further known issues, or none to leave out the built-in ones. Repeatable.",
    "shard": "Run only part I of N, counted from 1.",
    "timeout": "Seconds that a kernel may take on one call.",
    "repeat": "Make this many further calls on each case, to catch a race.",
    "out": "A folder for results.jsonl, report.md and report.html.",
    "label": "A name for the run, by which the `history` command shows it.",
}
WHERE = "Only the cases with these values, such as dtype=fp16,bf16, kv_len=128..512 or gqa=true. Repeatable."
