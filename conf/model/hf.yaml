# Any transformers checkpoint: model.name= a hub id or a folder. Its head decides the task.
library: transformers
