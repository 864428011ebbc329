# The Hugging Face hub, including gated ImageNet.
source: hub
