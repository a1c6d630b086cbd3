#!/usr/bin/env bash
# Runs a command until standard input closes. If it is still running GRACE seconds after that, it is killed.
#
#   tether.sh GRACE COMMAND...
exec 5<&0
"${@:2}" &
pid=$!
{
    read -r _ <&5
    kill $pid
    # Asking is not enough: a Dask worker that is told to stop while it is losing its scheduler can hang.
    for ((tenths = 0; tenths < $1 * 10; tenths++)); do
        kill -0 $pid || exit
        sleep 0.1
    done
    kill -KILL $pid
} >/dev/null 2>&1 &
wait $pid
