# Your own nn.Module: model._target_=package.module.Class model.checkpoint=PATH. See espnet.yaml.
task: classification
library: custom
name: ${._target_}
_target_: ???
args: null  # keywords for the target
