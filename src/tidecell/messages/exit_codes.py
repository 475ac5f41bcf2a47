"""Exit codes in words. As in a shell, 128 + N stands for signal N."""

# By Linux's numbers, since replicas run there whatever the reader's machine is. These are the
# signals that commonly end a process; any other code is more likely the program's own.
_SIGNALS = {
    1: ("SIGHUP", "hangup"),
    2: ("SIGINT", "interrupted"),
    3: ("SIGQUIT", "quit"),
    4: ("SIGILL", "illegal instruction"),
    5: ("SIGTRAP", "breakpoint trap"),
    6: ("SIGABRT", "aborted"),
    7: ("SIGBUS", "bus error"),
    8: ("SIGFPE", "arithmetic error"),
    9: ("SIGKILL", "killed"),
    10: ("SIGUSR1", "user signal 1"),
    11: ("SIGSEGV", "segmentation fault"),
    12: ("SIGUSR2", "user signal 2"),
    13: ("SIGPIPE", "broken pipe"),
    14: ("SIGALRM", "alarm clock"),
    15: ("SIGTERM", "terminated"),
    24: ("SIGXCPU", "CPU time limit exceeded"),
    25: ("SIGXFSZ", "file size limit exceeded"),
    31: ("SIGSYS", "bad system call"),
}


def signal_words(code: int | None) -> str | None:
    """Such as `segmentation fault`, if the code stands for a signal."""
    signal = _SIGNALS.get((code or 0) - 128)
    return signal and signal[1]


def ending_of(code: int | None) -> str:
    """What a process did, to follow its name in a sentence."""
    if signal := _SIGNALS.get((code or 0) - 128):
        return f"was ended by {signal[0]} ({signal[1]}, code {code})"
    return f"exited with code {code}"
