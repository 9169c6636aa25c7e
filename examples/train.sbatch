#!/bin/bash
# ResNet-50 on 2 machines with 4 GPUs each. Submit it again, or let Slurm requeue it: it resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@60
#SBATCH --requeue

# Each task is one rank. If the machines are offline, give --data the folder of a copy.
srun --kill-on-bad-exit \
  perfadvisor train --config bs2048-warmup-opt --data cifar100 --out runs/bs2048
