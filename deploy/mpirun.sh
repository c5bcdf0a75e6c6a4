#!/bin/bash
# Trains on several machines without a scheduler:
#
#   deploy/mpirun.sh deploy/hosts 16 resnet50-goyal --data /datasets/imagenet --out runs/resnet50
#
# Every host needs passwordless ssh, and must have kilonet and the data at the same paths as this one. Only the first
# host writes the run directory. `kilonet stop RUN` saves and ends the job. Run this again to resume, on any hosts.
# For a job that restarts by itself when a host is lost, use `kilonet train --hostfile FILE --restarts K` instead.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 HOST_FILE RANKS RECIPE --data PATH --out RUN [OPTION | KEY=VALUE]..." >&2
    exit 2
fi
hosts=$1 ranks=$2
shift 2

mpirun=${MPIRUN:-mpirun}
# Use the full path, because the Python environment is not activated on the other hosts.
kilonet=$(command -v kilonet)

case $("$mpirun" --version) in
    # Open MPI would bind each rank to one core, which would starve its loader processes.
    *open-mpi* | *"Open MPI"*)
        options=(--hostfile "$hosts" --bind-to none)
        # Open MPI forwards only its own variables by default. Add the rest, except those about this host or login.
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
