label: smollm2_360m
task: perplexity
library: transformers
name: HuggingFaceTB/SmolLM2-360M
