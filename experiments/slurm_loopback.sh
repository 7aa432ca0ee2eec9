#!/usr/bin/env bash
# Run a sharded sweep on a private, single-node Slurm that listens on loopback only.
# Jobs are requeued while they work, and the rows are compared with those of a plain run.
#
# Needs root, kvcomp with its `cluster` extra on the PATH, and Debian's slurmctld, slurmd,
# slurm-client and munge. Arguments are further overrides, such as model.name=FOLDER.
set -euo pipefail

for program in kvcomp munged slurmctld slurmd sbatch; do
  command -v "$program" >/dev/null || { echo "$program is not on the PATH." >&2; exit 1; }
done
[ "$(id -u)" = 0 ] || { echo "slurmd needs root." >&2; exit 1; }

here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
host=$(hostname -s)
sweep=(press=keydiff,ada_snapkv benchmark.lengths=256 benchmark.repeats=4 limit=12 "$@")
export SLURM_CONF=$work/slurm.conf OMP_NUM_THREADS=1
driver=

stop() {
  [ -z "$driver" ] || kill "$driver" 2>/dev/null || true
  if [ -f "$work/slurmctld.pid" ]; then  # jobs first: without the daemons they could not end
    scancel --partition=local || true
    for _ in $(seq 30); do
      [ -n "$(squeue --noheader)" ] || break
      sleep 1
    done
  fi
  for daemon in slurmd slurmctld munged; do
    [ ! -f "$work/$daemon.pid" ] || kill "$(cat "$work/$daemon.pid")" || true
  done
  echo "Logs and results are in $work"
}
trap stop EXIT

cat >"$SLURM_CONF" <<CONF
ClusterName=kvcomp
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=5
KillWait=1
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=local Nodes=ALL Default=YES State=UP
CONF

mkdir "$work/state" "$work/spool"
(umask 077 && head -c 1024 /dev/urandom >"$work/munge.key")
munged --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
  --pid-file="$work/munged.pid" --log-file="$work/munged.log" --seed-file="$work/munge.seed"
slurmctld
slurmd

kvcomp -m "${sweep[@]}" out="$work/sharded" shards=4 hydra/launcher=slurm \
  hydra.launcher.gpus_per_node=null hydra.launcher.cpus_per_task=1 hydra.launcher.mem_gb=2 &
driver=$!

# Once some rows are stored, kill and requeue the running jobs, as a preemption does.
until grep -qs '"kind": "row"' "$work"/sharded/records/*.jsonl; do
  kill -0 "$driver"
  sleep 0.1
done
scontrol requeue "$(squeue --noheader --states=RUNNING --format=%i | paste -sd,)"
wait "$driver"
driver=

kvcomp -m "${sweep[@]}" out="$work/plain" >/dev/null
"$(dirname "$(command -v kvcomp)")/python" "$here/slurm_check.py" "$work/sharded" "$work/plain"
