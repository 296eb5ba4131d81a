seq_len: 180
seed: 0
run_dir: outputs/finetune/b44eabe0b8
cache_dir: outputs/cache
data:
  shuffle: true
  validation: 0.02
  _target_: pipeline.sources.files.Files
  path: chats.jsonl
  format: null
  column: null
  document: null
  encoding: utf-8
  quotes: true
  limit: null
  max_tokens: null
  skip_bad: false
  max_record_size: 300MB
packer:
  isolate: true
  _target_: pipeline.data.packers.bestfit.BestFit
launch:
  processes: auto
  machines: 1
  machine_rank: 0
  address: 127.0.0.1
  port: null
  sharding: none
wandb:
  mode: disabled
  project: pipeline
  entity: null
  group: null
task:
  _target_: pipeline.tasks.train.run
tokenizer:
  name: base
  revision: null
model:
  name: base
  revision: null
  trust_remote_code: false
adapter:
  kind: lora
  rank: 1
  alpha: 32
  dropout: 0.0
  modules:
  - q_proj
optim:
  _target_: torch.optim.AdamW
  lr: 0.0004
  auto_lr:
    scratch: 0.001
    adapter: 0.0004
    full: 2.0e-05
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  fused: true
trainer:
  objective: sft
  batch_size: 1
  steps: null
  epochs: 8
  overlong: error
  warmup: 0.03
  decay: 0.6
  clip: 1.0
  precision: auto
  device: auto
  memory: null
  micro_batch_size: auto
  compile: false
  save_every: auto
  keep_checkpoints: 3
  eval_every: auto
  eval_tokens: 131072
  time_limit: 1s
choices:
  experiment: finetune
  trainer: sft
  optim: adamw
  adapter: lora
  model: pretrained
  packer: bestfit
  tokenizer: pretrained
  data: files
  task: train
overrides:
- experiment=finetune
- model.name=base
- data.path=chats.jsonl
- adapter.rank=1
- adapter.modules=[q_proj]
- trainer.time_limit=1s
- wandb.mode=disabled
