label: smollm2_1.7b
task: perplexity
library: transformers
name: HuggingFaceTB/SmolLM2-1.7B
