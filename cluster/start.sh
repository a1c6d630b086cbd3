#!/usr/bin/env bash
# Starts a scheduler and workers on several hosts, and stops them all when it is ended.
#
#   start.sh CERTIFICATES SCHEDULER_HOST WORKER_HOST... [-- options of dask worker]
#
# This folder, CERTIFICATES and PYTHON must have the same paths on every host.
# REMOTE is run as `$REMOTE HOST COMMAND`; by default it is ssh.
# GRACE is how many seconds each process gets to stop before it is killed; by default 15.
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
    ${REMOTE:-ssh} "$1" "$(printf '%q ' "$here/tether.sh" "${GRACE:-15}" "${@:2}")" <&4 3>&- 4<&- &
}

trap 'exec 3>&-; wait' EXIT
on "$scheduler" "${node[@]}" scheduler "$scheduler"
scheduler_job=$!
for host in "${hosts[@]}"; do
    on "$host" "${node[@]}" worker "$host" "$scheduler" "${@:2}"
done
echo "connect to tls://$scheduler:${PORT:-8786}"
wait $scheduler_job
