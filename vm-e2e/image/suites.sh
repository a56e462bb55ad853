#!/bin/bash
# Runs the test programs in the current directory, as root on a disposable machine. Arguments are filters.
export HOLDOVER_BIN=$PWD/holdover
status=0
uname -sr
# The scenarios change the whole machine, so they take turns.
./guest --test-threads 1 "$@" || status=1
[ "${scenarios_only:-}" = true ] || ./bare_metal --test-threads 2 "$@" || status=1
exit $status
