label: smollm2
task: perplexity
library: transformers
name: HuggingFaceTB/SmolLM2-135M
