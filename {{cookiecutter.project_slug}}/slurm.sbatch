#!/bin/bash
# One task for each GPU. Submit from this folder, with the Python environment active:
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --cpus-per-task 8 slurm.sbatch --epochs 100
# Words after the script's name go to train.py. A requeued job finds its run's folder and resumes.
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# Slurm sends SIGTERM on pre-emption, when it requeues the job itself, and on scancel. Wait for the ranks to save.
ended=no
trap 'ended=yes' TERM

# Without ddp_extras/, train.py finds its folder after a requeue only if it is named.
[ -d ddp_extras ] || grep -qs '^out.dir:' config.yaml || set -- --out-dir "runs/slurm-$SLURM_JOB_ID" "$@"

python=python3
[ -x .venv/bin/python ] && python=.venv/bin/python
srun --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${PYTHON:-$python}" train.py "$@"
status=$?

# 75: stopped and saved, on the signal that comes two minutes before the time limit, which --requeue does not cover.
if [ "$status" -eq 75 ] && [ "$ended" = no ]; then
    job=$SLURM_JOB_ID  # in a job array, one element has the whole array's number, and would take its siblings along
    [ -n "${SLURM_ARRAY_TASK_ID:-}" ] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    scontrol requeue "$job"
fi
exit "$status"
