defaults:
  - _self_
  - model: resnet18
  - format: all_mixed
  - data: auto
  - table: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

formats: null     # several formats to compare, in place of format=, as in formats=[int8,fp8,auto]
tolerance: null   # the loss that the answer accepts, in the score's units; null is 1 point, or 1% of a perplexity
seeds: 1          # repeat the calibration this many times, and put its spread into the intervals

# A failed gate exits with 3.
gate:
  max_drop: null         # fail if a format loses more than this against FP32, in the score's units
  baseline: null         # fail if the scores are worse than those in this file
  update: false          # write that file instead
  max_regression: 0      # the loss against the baseline that still passes
  max_error_growth: 1.4  # the same for the error against FP32, as a factor; null turns it off

sensitivity:
  samples: null  # to find the layers that hurt on; null suits the task, and 0 leaves them out

# Each choice of model= fills these in.
model:
  label: ${.name}   # the model's name in results
  task: null        # classification, detection, segmentation, text, perplexity, text_features or image_features;
                    # null asks a transformers checkpoint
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
    bgr: false      # blue first, as OpenCV has it
    antialias: true  # when it is resized

data:
  source: ???                         # data= sets it
  root: ${oc.env:QUANTLIB_DATA,null}  # a folder of standard layouts
  path: null                          # your own image folder, or CSV, TSV, JSONL or plain text file
  calibration_path: null              # the same for calibration; null takes the training split, or part of `path`
  text: null                          # the one or two columns of text in your own file
  label: null                         # its column of labels

weights: ${oc.env:QUANTLIB_WEIGHTS,null}  # published checkpoint files fetched by hand; null is weights/ beside data.root
output: outputs   # the folder for results, plans and reports
export: null      # also save the quantized model: safetensors, onnx or compressed_tensors, or a list
row: null         # compute only this row of a table, counted from 0
seed: 0           # draws the calibration samples
device: auto      # CUDA if there is one
dtype: float32    # or float16, bfloat16
workers: null     # processes that decode images; null suits the device
search: sampled   # or exhaustive: score candidates on all the calibration data
backend: null     # mac runs each layer on the bit-accurate unit below; null takes the fastest exact kernels

# For backend=mac. docs/mac.md defines each.
unit:
  width: 16               # multipliers in a lane
  summation: tree         # of floats: tree, aligned or fixed
  order: pairwise         # of a tree: pairwise, halving or sequential
  window: null            # bits kept of each aligned term
  accumulator_bits: null  # null is 32, or all that a fixed-point sum needs
  saturate: false
  fp11_lanes: 2           # 1 runs FP8 at FP16's rate

calibration:
  samples: 256    # to set the scales on
  rows: 1024      # input rows kept per layer for the search

eval:
  limit: null       # evaluate on this many samples
  batch_size: null  # null suits the task and the device
  resamples: 1000   # for the bootstrap intervals
  memory_gb: 8      # for the quantized models that run side by side

glue:
  task: ${oc.select:model.glue_task,mrpc}  # cola, sst2, mrpc, stsb, qqp, mnli, qnli or rte
  length: null  # tokens kept of a text; null is 128 for GLUE, and all that the model takes for your own file

lm:
  window: 1024   # tokens in each piece of a language model's text
  limit: null    # windows to evaluate on, in place of eval.limit
  samples: null  # windows to calibrate on, in place of calibration.samples
  blank_lines: false  # put a blank line between the text's lines, as most papers do with WikiText-2
  by_block: null   # keep one transformer block in memory at a time; null does so for a large model
  tasks: null      # also score these zero-shot tasks: lm-eval's names or task files, as in lm.tasks=[piqa]
  questions: null  # of each of those, drawn at random; null takes all

# For `make hardware`.
liberty: null  # a cell library's .lib or .lib.gz; null counts transistors
hardware:
  readings: true  # also synthesise the units that test the paper's claims
  models: [mobilenetv2, distilbert]  # the first also gives the codes for energy
  samples: 64     # to evaluate each model on
  sets: [int8, nia, mixed_fp8, limited_mix, hif8]  # recipes or formats, each of which gets a unit of its own
  accumulator_bits: [16, 20, 32]

# For `make finetune`.
finetune:
  tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte]
  base: google-bert/bert-base-uncased
  epochs: 3
  rows: null      # train on this many rows
  batch_size: 32
  learning_rate: 3e-5
  bfloat16: false  # mixed precision; the saved weights are float32 either way

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output}/sweeps/${now:%Y-%m-%d_%H-%M-%S-%f}
    subdir: ${hydra.job.num}
  job:
    chdir: false
