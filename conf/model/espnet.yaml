# The worked example of your own architecture: any importable class or function that returns an nn.Module.
label: espnet
task: segmentation
library: custom
name: espnet_p_2_q_8
_target_: quantlib_tasks.models.espnet.ESPNet
args: {classes: 20, level2_blocks: 2, level3_blocks: 8}
url: https://raw.githubusercontent.com/sacmehta/ESPNet/afe71c3/pretrained/decoder/espnet_p_2_q_8.pth
sha256: 343b0e77e8545d36113c4f3efbf1ee349256f25c97c9f9d5ddefe45f2f49763e
image:
  size: [512, 1024]
  antialias: false
  bgr: true
  # The authors standardize values in 0..255 and then divide by 255, so only their mean is rescaled here.
  mean: [0.28389137, 0.32513294, 0.28689569]
  std: [45.3192, 46.1529, 44.9148]
