#!/bin/sh
# `elastic train`, except that a stop is a success: KubeRay retries every job that fails,
# and a retry would resume the run that someone has just stopped.
python -m elastic train "$@"
status=$?
[ "$status" = 3 ] || exit "$status"
