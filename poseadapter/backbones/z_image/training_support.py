"""Z-Image's LoRA targets and activation memory."""

from poseadapter.backbones.training_support import TrainingSupport


class ZImageTrainingSupport(TrainingSupport):
    lora_targets = "attention.to_q", "attention.to_k", "attention.to_v", "attention.to_out.0"
    saved_activations = 35, 73


TRAINING_SUPPORT = ZImageTrainingSupport()
