_target_: bitsandbytes.optim.AdamW8bit
lr: auto
auto_lr:
  scratch: 1e-3  # at a width of 256; falls with the square root of the width
  adapter: 4e-4
  full: 2e-5
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: auto  # 0.01, and up to 0.1 for a long run of a larger preset
