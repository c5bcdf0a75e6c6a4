"""What a command's exit status means. 0 is done."""

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 75  # with a checkpoint saved; sysexits.h's "try again"
INTERRUPTED_UNSAVED = 130
