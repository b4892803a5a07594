#!/usr/bin/env bash
# A Slurm job that outlives its time limit: shortly before the limit it saves, stops and requeues itself, and
# each time it starts, it resumes. So does a job that Slurm requeues after preemption or a failed node.
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 4 --time 4:00:00 scripts/slurm.sh --out runs/big -e d48 ...
#
# Submit it from the folder that holds train_gpt, or set TRAIN_GPT. --out must be on a shared file system.
# Without --ntasks or --ntasks-per-node, there is a rank for each GPU of the allocation, or else for each of its tasks.
# SIGTERM, as from scancel, also saves and stops, but does not requeue. docs/faults.md has more on that.
# The signal has to leave time for one step and one save: for a large model, pass sbatch an earlier --signal.
# NCCL needs each rank to see all of its host's GPUs. So use --gpus-per-node, never --gpus-per-task; and if you
# start train_gpt with srun instead of this script, give srun --gpu-bind=none.
#SBATCH --job-name=train_gpt
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

# Either signal asks the ranks to save and stop. SIGUSR1 is the one that every mpirun passes on to them.
job='' signal=''
# shellcheck disable=SC2317  # The traps call it.
pass_on() {
  [[ $signal == TERM ]] || signal=$1
  if [[ -n $job ]]; then kill -USR1 "$job" 2> /dev/null; fi
}
trap 'pass_on USR1' USR1
trap 'pass_on TERM' TERM

# Slurm sets SLURM_NTASKS only if it was asked for tasks. It always lists each host's, as in "8(x2),4".
ranks=${SLURM_NTASKS:-0}
gpus=${SLURM_GPUS_ON_NODE:-$(nvidia-smi -L 2> /dev/null | grep -c '^GPU')}
if ((ranks == 0 && gpus > 0)) && [[ -z ${SLURM_NTASKS_PER_NODE:-} ]]; then
  export SLURM_TASKS_PER_NODE="$gpus(x${SLURM_JOB_NUM_NODES:-1})" # mpirun places the ranks by this.
fi
if ((ranks == 0)); then
  IFS=, read -ra groups <<< "${SLURM_TASKS_PER_NODE:-1}"
  for group in "${groups[@]}"; do
    [[ $group =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]] && ranks=$((ranks + BASH_REMATCH[1] * ${BASH_REMATCH[3]:-1}))
  done
fi

# mpirun takes the hosts from Slurm. Slurm runs a copy of this script, so the launch line that `make` found is looked
# for beside the program.
program=${TRAIN_GPT:-./train_gpt}
read -ra launcher <<< "${LAUNCH:-$(sed -n 's/^LAUNCH := //p' "$(dirname "$program")/build/config.mk" 2> /dev/null)}"
launcher=("${launcher[@]:-mpirun}" -np "$ranks")

# mpirun has srun start one task on each host, and that task starts the host's ranks. So it must be given all of
# the job's cores and GPUs there, and not one task's share.
export SLURM_CPU_BIND=none SLURM_GPU_BIND=none
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK

# Asks each rank for its host and its cores. A rank on a GPU keeps two threads busy: its own, and NCCL's.
# shellcheck disable=SC2016  # Each rank's shell expands these.
"${launcher[@]}" sh -c 'unset OMP_NUM_THREADS; echo "$(uname -n) $(nproc) $(sed -n "s/^Cpus_allowed_list:\s*//p" /proc/self/status)"' < /dev/null |
  sort | uniq -c | while read -r sharing host count cores; do
    echo "cores     $host: $sharing rank(s) on $count core(s), $cores"
    if [[ -n ${SLURM_GPUS_ON_NODE:-} && $count =~ ^[0-9]+$ ]] && ((count < 2 * sharing)); then
      echo "slurm.sh: WARNING: $host has under 2 cores a rank, which slows its GPUs. Give sbatch --cpus-per-task 4." >&2
    fi
  done

# scancel sends SIGTERM to mpirun too, and Open MPI's answers that by killing the ranks. So it is kept from mpirun.
if env --block-signal=TERM true 2> /dev/null; then launcher=(env --block-signal=TERM "${launcher[@]}"); fi

status=0
if [[ -z $signal ]]; then
  "${launcher[@]}" "$program" "$@" --resume &
  job=$!
  # Each signal ends a wait early. The last wait gives the job's own status.
  while kill -0 "$job" 2> /dev/null; do wait "$job"; done
  wait "$job"
  status=$?
fi
# If that was the last step, the requeued job finds the run finished and exits at once.
if [[ $signal == USR1 ]] && ((status == 0)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
