#!/usr/bin/env bash
# Usage: make-certificates.sh FOLDER
# Makes a private authority, and one certificate for the scheduler, workers and clients. It lasts a year.
# Whoever can read FOLDER can run code on the cluster.
set -euo pipefail

folder=${1:?usage: make-certificates.sh FOLDER}
for name in ca.pem ca.key cert.pem key.pem; do
    if [[ -e $folder/$name ]]; then
        echo "$folder already holds $name; choose another folder" >&2
        exit 1
    fi
done
umask 077
mkdir -p "$folder"
cd "$folder"

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)
openssl req -x509 "${new_key[@]}" -days 365 -subj /CN=locograd-authority -keyout ca.key -out ca.pem \
    -addext keyUsage=critical,keyCertSign
openssl req -new "${new_key[@]}" -subj /CN=locograd -keyout key.pem |
    openssl x509 -req -days 365 -CA ca.pem -CAkey ca.key -set_serial 1 -out cert.pem \
        -extfile <(echo authorityKeyIdentifier=keyid)
rm ca.key  # so that nobody can sign another
