#!/bin/bash
# `kilonet slurm` writes this script with your values. To use it by hand, edit the part above the line of dashes.
#SBATCH --job-name=kilonet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
##SBATCH --partition=gpu
##SBATCH --account=my-project
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

modules=()
retries=2
run=runs/resnet50
# --mpi is pmi2 for MPICH, pmix for Open MPI and cray_shasta for Cray MPICH.
launch=(srun --kill-on-bad-exit --export=ALL --mpi=pmi2 --cpus-per-task=8)
train=(kilonet train resnet50-goyal --data /datasets/imagenet --out "$run" --device cuda)

# ----------------------------------------------------------------------------------------------------------------------
# Trains until Slurm sends its warning signal, then saves and requeues the job. This repeats until the run has finished.

# USR1 makes the ranks save and exit. It is safe to send to srun, which only forwards it.
trap '[[ -z ${step:-} ]] || kill -USR1 "$step" 2>/dev/null' USR1 TERM

for name in "${modules[@]}"; do
    module load "$name" || exit 2
done

# In a job array, the last task's job id also names the whole array, so use the ARRAY_TASK form.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
# The retry counter: this file gains one byte for each attempt in a row that saves no checkpoint.
fruitless=$run/.slurm-$job.attempts

newest_checkpoint() {
    local checkpoints=("$run"/checkpoints/step-*.safetensors)
    echo "${checkpoints[-1]}"
}

give_up() {
    echo "kilonet: not requeueing, because $1" >&2
    exit "$status"
}

# Tries a command eight times over about a minute, because Slurm's controller may be busy or restarting.
patiently() {
    local pause
    for pause in 1 2 4 8 15 15 15; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

before=$(newest_checkpoint)
"${launch[@]}" "${train[@]}" &
step=$!
# A trapped signal interrupts `wait`, so wait again until srun has exited.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
step=

[[ $(newest_checkpoint) == "$before" ]] || rm -f "$fruitless"
((status != 0)) || exit 0
((status != 2)) || give_up "the input was refused"
((status != 75)) || [[ -e $run/run.json ]] || give_up "the run directory has moved"
[[ ! -e $run/run.stop ]] || give_up "the run was asked to stop"
! grep -qsx diverged "$run/run.state" || give_up "the run has diverged"

# A cancelled job must stay cancelled, and Slurm itself requeues a job that it is pre-empting.
case $(patiently squeue --noheader --jobs="$job" --format='%T %r') in
    "") give_up "squeue does not say whether the job was cancelled; submit it again to go on" ;;
    RUNNING* | *TimeLimit) ;;
    *) give_up "Slurm itself is cancelling or requeueing the job" ;;
esac

if [[ $(newest_checkpoint) == "$before" ]]; then
    { mkdir -p "$run" && echo >>"$fruitless"; } || give_up "the run directory cannot be written"
    (($(wc -c <"$fruitless") <= retries)) || give_up "$((retries + 1)) attempts in a row have saved no checkpoint"
fi

echo "kilonet: requeueing job $job after exit status $status" >&2
patiently scontrol requeue "$job" || give_up "scontrol keeps failing; submit the job again to go on"
exit "$status"
