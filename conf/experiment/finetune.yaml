# @package _global_
defaults:
  - override /tokenizer: pretrained
  - override /packer: bestfit
  - override /model: pretrained
  - override /adapter: lora
  - override /optim: adamw
  - override /trainer: sft
