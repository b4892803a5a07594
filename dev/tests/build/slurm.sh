# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# scripts/slurm.sh, with a launcher that starts two processes here.

mock found-mpirun << 'END'
echo "share ${SLURM_CPUS_PER_TASK:-none}, binding $SLURM_CPU_BIND and $SLURM_GPU_BIND" >&2
"${@:3}" && "${@:3}"
END
mock nproc << 'END'
echo "$CORES"
END
mock train_gpt << 'END'
echo "trained with $*"
END
mkdir bin/build && echo "LAUNCH := found-mpirun" > bin/build/config.mk
export TRAIN_GPT=$here/bin/train_gpt SLURM_NTASKS=2 SLURM_GPUS_ON_NODE=2

CORES=8 SLURM_CPUS_PER_TASK=4 run "$sources/scripts/slurm.sh" --out big
expect "the job says which cores its ranks have" 0 '2 rank\(s\) on 8 core' '!WARNING' 'trained with --out big --resume'
expect "the launcher is the one that make found, and gets the whole host" 0 'share none, binding none and none' '!share 4'
CORES=2 run "$sources/scripts/slurm.sh" --out big
expect "one core a rank gets a warning with its remedy" 0 'WARNING.*--cpus-per-task 4' 'trained with'
run grep -m 1 'sbatch --nodes' "$sources/scripts/slurm.sh"
expect "the example asks for cores" 0 '--cpus-per-task 4'
run grep '^#SBATCH' "$sources/scripts/slurm.sh"
expect "Slurm is asked to warn the script itself, and may requeue it" 0 '--signal=B:USR1@' '--requeue' '--open-mode=append'

# This launcher says what it was asked for. Like Open MPI 5's, it dies of SIGTERM, and saves only on SIGUSR1.
mock found-mpirun << 'END'
[[ $3 == sh ]] && exit
echo "$2 ranks, placed as ${SLURM_TASKS_PER_NODE:-Slurm says}"
[[ -n ${SIGNAL:-} ]] || exit 0
exec perl -e '$SIG{USR1} = sub { print "saved\n"; exit $ENV{STATUS} }; kill $ENV{SIGNAL}, getppid; kill "TERM", $$ if $ENV{SIGNAL} eq "TERM"; sleep 20; exit 9'
END
mock nvidia-smi << 'END'
for ((i = 0; i < ${CARDS:-0}; i++)); do echo "GPU $i: a card"; done
END
mock scontrol << 'END'
echo "scontrol $*"
END
unset SLURM_NTASKS SLURM_GPUS_ON_NODE
export SLURM_JOB_ID=7

SLURM_GPUS_ON_NODE=8 SLURM_TASKS_PER_NODE=128 run "$sources/scripts/slurm.sh"
expect "a whole host gets a rank for each GPU" 0 '^8 ranks'
CARDS=4 SLURM_JOB_NUM_NODES=2 SLURM_TASKS_PER_NODE='128(x2)' run "$sources/scripts/slurm.sh"
expect "so does each of several, also where Slurm does not count the GPUs" 0 '^8 ranks, placed as 4\(x2\)'
SLURM_TASKS_PER_NODE='8(x2),4' run "$sources/scripts/slurm.sh"
expect "without GPUs there is a rank for each task" 0 '^20 ranks'
SLURM_GPUS_ON_NODE=8 SLURM_NTASKS=3 run "$sources/scripts/slurm.sh"
expect "tasks that were asked for count" 0 '^3 ranks'

SIGNAL=TERM STATUS=0 run "$sources/scripts/slurm.sh"
expect "SIGTERM to the script and its launcher saves, and does not requeue" 0 'saved' '!scontrol'
SIGNAL=USR1 STATUS=0 run "$sources/scripts/slurm.sh"
expect "the time limit saves and requeues" 0 'saved' 'scontrol requeue 7'
SIGNAL=USR1 STATUS=1 run "$sources/scripts/slurm.sh"
expect "a run that ends diverged is not requeued" 1 'saved' '!scontrol'
