# A cluster's settings for `kilonet slurm`. Copy this file to ~/.config/kilonet/site.yaml, or pass it as --site.
partition: gpu
account: my-project
time: "4:00:00"
gpus_per_node: 8
cpus_per_rank: 12
mpi: openmpi
modules: [cuda/12.6, openmpi/4.1]
environment: {NCCL_SOCKET_IFNAME: ib0}
sbatch: [--mem=0, --exclusive]
