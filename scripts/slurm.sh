#!/usr/bin/env bash
# A Slurm job that outlives its time limit: shortly before the limit it saves, stops and requeues itself, and
# each time it starts, it resumes. So does a job that Slurm requeues after preemption or a failed node.
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 scripts/slurm.sh --out runs/big -e d48 ...
#
# Submit it from the folder that holds train_gpt, or set TRAIN_GPT. --out must be on a shared file system.
# The signal has to leave time for one step and one save: for a large model, pass sbatch an earlier --signal.
#SBATCH --job-name=train_gpt
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

# mpirun takes the hosts from Slurm, and both MPICH's and Open MPI's pass SIGUSR1 on to the ranks.
read -ra launcher <<< "${LAUNCH:-mpirun}"
out_of_time=0
"${launcher[@]}" -np "${SLURM_NTASKS:-1}" "${TRAIN_GPT:-./train_gpt}" "$@" --resume &
job=$!
trap 'out_of_time=1; kill -USR1 "$job"' USR1

# The signal ends the first wait early.
wait "$job"
status=$?
if ((out_of_time)); then
  wait "$job"
  status=$?
  # If that was the last step, the requeued job finds the run finished and exits at once.
  if ((status == 0)); then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"
