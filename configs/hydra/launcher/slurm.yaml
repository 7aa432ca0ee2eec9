# A Slurm job array, with one GPU a job. A job that is preempted or times out is requeued.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 64
timeout_min: 240
max_num_timeout: 20
stderr_to_stdout: true
