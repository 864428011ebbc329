label: bert
task: text
library: transformers
name: google-bert/bert-base-uncased  # runs as it is on the embedded sample
# For each GLUE task, unless `make finetune` has made a local one.
finetuned:
  cola: textattack/bert-base-uncased-CoLA
  sst2: textattack/bert-base-uncased-SST-2
  mrpc: textattack/bert-base-uncased-MRPC
  stsb: textattack/bert-base-uncased-STS-B
  qqp: textattack/bert-base-uncased-QQP
  mnli: textattack/bert-base-uncased-MNLI
  qnli: textattack/bert-base-uncased-QNLI
  rte: textattack/bert-base-uncased-RTE
# For checkpoints whose outputs have no names.
output_orders:
  textattack/bert-base-uncased-MNLI: [contradiction, entailment, neutral]
