# Muon for the hidden matrices, AdamW for the rest. Updates are scaled to AdamW's RMS, so both use one learning rate.
_target_: pipeline.train.muon.Muon
lr: auto  # the peak learning rate; auto: from optim.auto_lr
auto_lr:
  scratch: 8e-3  # the learning rate for a preset of width 256
  adapter: 5e-4  # the learning rate for LoRA and QLoRA
  full: 3e-5  # the learning rate for full fine-tuning
momentum: 0.9  # Muon's momentum
orthogonalization: auto  # newton_schulz takes 5 iterations, and polar_express 3; auto: polar_express for pretraining up to the size of tiny
betas: [0.8, 0.95]  # AdamW's betas
eps: 1e-10  # AdamW's epsilon
weight_decay: auto  # applied to hidden matrices; auto: 0.01, and up to 0.1 for a long run of a larger preset
