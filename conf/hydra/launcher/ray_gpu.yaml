# One GPU a job, on the Ray cluster that RAY_ADDRESS names or on this machine.
defaults: [ray]
ray:
  remote:
    num_gpus: 1
