# Any timm classifier: model.name=convnext_tiny, a hub id or a folder.
task: classification
library: timm
