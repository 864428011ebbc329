label: distilbert
task: text
library: transformers
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
glue_task: sst2
