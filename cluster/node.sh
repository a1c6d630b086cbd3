#!/usr/bin/env bash
# Runs the scheduler, or the workers, of this host, over TLS.
#
#   node.sh CERTIFICATES scheduler THIS_HOST [options of dask scheduler]
#   node.sh CERTIFICATES worker THIS_HOST SCHEDULER_HOST [options of dask worker]
#
# THIS_HOST is the name or address to listen on. PYTHON is the interpreter, and PORT the scheduler's.
set -euo pipefail

usage="see the top of $0 for its arguments"
certificates=${1:?$usage} role=${2:?$usage} host=${3:?$usage}
here=$(cd "$(dirname "$0")" && pwd)
export DASK_CONFIG=${DASK_CONFIG:-$here/dask.yaml}
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1  # locograd gives BLAS a worker's threads itself

dask=("${PYTHON:-python3}" -m dask)
# The dashboard has no password, so it is for this host alone.
common=(--host "$host" --protocol tls --dashboard-address 127.0.0.1:0)
common+=(--tls-ca-file "$certificates/ca.pem" --tls-cert "$certificates/cert.pem" --tls-key "$certificates/key.pem")

case $role in
scheduler)
    exec "${dask[@]}" scheduler "${common[@]}" --port "${PORT:-8786}" "${@:4}"
    ;;
worker)
    exec "${dask[@]}" worker "tls://${4:?$usage}:${PORT:-8786}" "${common[@]}" --preload "$here/preload.py" \
        --name "$host" --nworkers "$(env -u OMP_NUM_THREADS nproc)" --nthreads 1 --death-timeout 120 "${@:5}"
    ;;
*)
    echo "$usage" >&2
    exit 2
    ;;
esac
