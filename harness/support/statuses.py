"""The exit statuses."""

PASSED, FAILED, WRONG_CALL, INCOMPLETE = range(4)
