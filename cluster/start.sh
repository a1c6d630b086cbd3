#!/usr/bin/env bash
# Starts a scheduler and workers on several hosts, and stops them all when it is ended.
#
#   start.sh CERTIFICATES SCHEDULER_HOST WORKER_HOST... [-- options of dask worker]
#
# This folder, CERTIFICATES and PYTHON must have the same paths on every host.
# REMOTE is run as `$REMOTE HOST COMMAND`; by default it is ssh.
set -euo pipefail

usage="see the top of $0 for its arguments"
certificates=$(cd "${1:?$usage}" && pwd) scheduler=${2:?$usage}
: "${3:?$usage}"
shift 2
hosts=()
while (($#)) && [[ $1 != -- ]]; do
    hosts+=("$1")
    shift
done
here=$(cd "$(dirname "$0")" && pwd)
node=(env "PYTHON=${PYTHON:-$(command -v python3)}" "PORT=${PORT:-8786}" "$here/node.sh" "$certificates")

# Every remote command reads this pipe, and stops when it closes. So even a killed script leaves nothing running.
pipe=$(mktemp -d)/lifeline
mkfifo "$pipe"
exec 3<>"$pipe" 4<"$pipe"
rm -r "$(dirname "$pipe")"

on() {
    local tethered='exec 5<&0; "$@" & pid=$!; { read -r _ <&5; kill $pid; } >/dev/null 2>&1 & wait $pid'
    ${REMOTE:-ssh} "$1" "$(printf '%q ' bash -c "$tethered" node "${@:2}")" <&4 3>&- 4<&- &
}

trap 'exec 3>&-; wait' EXIT
on "$scheduler" "${node[@]}" scheduler "$scheduler"
scheduler_job=$!
for host in "${hosts[@]}"; do
    on "$host" "${node[@]}" worker "$host" "$scheduler" "${@:2}"
done
echo "connect to tls://$scheduler:${PORT:-8786}"
wait $scheduler_job
