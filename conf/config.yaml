defaults:
  - _self_
  - model: resnet18
  - format: all_mixed
  - data: auto
  - table: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Each file in model/ fills these in.
model:
  label: ${.name}   # the model's name in results
  task: null        # classification, detection, segmentation, text or perplexity; null asks a transformers checkpoint
  library: ???      # timm, transformers, openmmlab or custom
  name: ???         # a hub id, a folder or an OpenMMLab config
  revision: null    # a hub commit, tag or branch
  checkpoint: null  # a local file or folder to use in place of the published weights
  url: null         # where the published weights are, if not on the hub
  sha256: null      # that file's checksum, or its first digits; null takes them from a name like net-1a2b3c4d.pth
  labels: null      # the class name of each output; or sorted or numbers, for how the data's classes map to outputs
  image:            # preprocessing for a custom model; other models bring their own
    size: 224       # the side of a centre crop, [height, width] to stretch to, or null to leave as it is
    crop: 0.875     # the share of the short side that the centre crop keeps
    mean: [0.485, 0.456, 0.406]  # of values in 0..1
    std: [0.229, 0.224, 0.225]
    bgr: false
    antialias: true

# Each file in data/ sets the source.
data:
  source: ???
  root: ${oc.env:QUANTLIB_DATA,null}  # a folder of standard layouts
  path: null                          # your own image folder, or CSV, TSV, JSONL or plain text file
  calibration_path: null              # the same for calibration; null takes the training split, or part of `path`
  text: null                          # the one or two columns of text in your own file
  label: null                         # its column of labels

# format.OPTION=VALUE changes the recipe, or each of a table's. docs/recipes.md lists the options.

weights: ${oc.env:QUANTLIB_WEIGHTS,null}  # published checkpoint files fetched by hand; null is weights/ beside data.root
output: outputs
export: null      # also save the quantized model: safetensors, onnx, or a list of both
row: null         # compute only this row of a table, counted from 0
seed: 0
device: auto      # CUDA if there is one
dtype: float32    # or float16, bfloat16
workers: null     # processes that decode images; null suits the device
search: sampled   # or exhaustive: score candidates on all the calibration data

calibration:
  samples: 256
  rows: 1024      # input rows kept per layer for the search

eval:
  limit: null       # evaluate on this many samples
  batch_size: null  # null suits the task and the device
  resamples: 1000   # for the bootstrap intervals
  memory_gb: 8      # for the quantized models that run side by side

glue:
  task: ${oc.select:model.glue_task,mrpc}
  length: null  # tokens kept of a text; null is 128 for GLUE, and all that the model takes for your own file

lm:
  window: 1024
  limit: null    # windows to evaluate on, in place of eval.limit
  samples: null  # windows to calibrate on, in place of calibration.samples

finetune:
  tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte]
  base: google-bert/bert-base-uncased
  epochs: 3
  rows: null      # train on this many rows
  batch_size: 32
  learning_rate: 3e-5
  bfloat16: false  # mixed precision; the saved weights are float32 either way

hydra:
  help:
    app_name: quantlib-run
    header: Quantize a model to 8-bit formats, and measure what that costs. For example, model=bert format=all_mixed
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output}/sweeps/${now:%Y-%m-%d_%H-%M-%S-%f}
    subdir: ${hydra.job.num}
  job:
    chdir: false
