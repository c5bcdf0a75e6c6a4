#!/bin/bash
# Trains on several machines without a scheduler:
#
#   deploy/mpirun.sh deploy/hosts 16 resnet50-goyal --data /datasets/imagenet --out runs/resnet50
#
# Each machine needs ssh without a password, and kilonet and the data at the same paths as here. Only the first writes
# the run directory. `kilonet stop RUN` saves and ends the job; running this again resumes it, on any hosts.
# To go on by itself when a machine is lost, use `kilonet train --hostfile FILE --restarts K`.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 HOST_FILE RANKS RECIPE --data PATH --out RUN [OPTION | KEY=VALUE]..." >&2
    exit 2
fi
hosts=$1 ranks=$2
shift 2

mpirun=${MPIRUN:-mpirun}
# The other machines' shells have no environment activated.
kilonet=$(command -v kilonet)

case $("$mpirun" --version) in
    # Open MPI would bind each rank to one core, which starves its loader.
    *open-mpi* | *"Open MPI"*)
        options=(--hostfile "$hosts" --bind-to none)
        # It forwards only its own variables unless told. Those that describe this machine or login stay here.
        for name in $(compgen -e); do
            case $name in
                OMPI_* | SSH_* | XDG_RUNTIME_* | XDG_SESSION_* | HOST | HOSTNAME | DISPLAY | TMPDIR | _) ;;
                *) options+=(-x "$name") ;;
            esac
        done
        ;;
    *) options=(-f "$hosts") ;;
esac
exec "$mpirun" "${options[@]}" -n "$ranks" "$kilonet" train "$@"
