# One GPU a job, on the Ray cluster that RAY_ADDRESS names or on this machine.
defaults: [ray]
ray:
  init:
    object_store_memory: null  # the launcher would set one, which Ray refuses when it joins a cluster
  remote:
    num_gpus: 1
