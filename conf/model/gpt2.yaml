label: gpt2
task: perplexity
library: transformers
name: openai-community/gpt2
