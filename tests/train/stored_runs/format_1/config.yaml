seq_len: 8
seed: 0
run_dir: outputs/default/2d12dd7314
cache_dir: outputs/cache
data:
  shuffle: true
  validation: 0.02
  _target_: pipeline.sources.files.Files
  path: ids.jsonl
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
  isolate: false
  _target_: pipeline.data.packers.bos_aligned.BosAligned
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
  _target_: pipeline.tokenizer.training.bpe.ByteLevelBpeTrainer
  vocab_size: 16
  min_frequency: 2
  special_tokens:
  - <|bos|>
  - <|eos|>
  - <|pad|>
  memory: auto
  sample: null
  sample_seed: 0
model:
  layers: 1
  width: 8
  heads: 1
  kv_heads: 1
  mlp_width: 8
  seq_len: 256
  context: 2048
  tie_embeddings: false
adapter:
  kind: none
optim:
  _target_: pipeline.train.muon.Muon
  lr: 0.05
  auto_lr:
    scratch: 0.008
    adapter: 0.0005
    full: 3.0e-05
  momentum: 0.9
  betas:
  - 0.8
  - 0.95
  eps: 1.0e-10
  weight_decay: 0.01
trainer:
  objective: pretrain
  batch_size: 2
  steps: 10
  epochs: 1
  overlong: split
  warmup: 0.03
  decay: 0.6
  clip: 1.0
  precision: auto
  device: auto
  memory: null
  micro_batch_size: auto
  compile: false
  save_every: 4
  keep_checkpoints: 3
  eval_every: auto
  eval_tokens: 131072
  time_limit: null
choices:
  experiment: null
  trainer: pretrain
  optim: muon
  adapter: none
  model: tiny
  packer: bos_aligned
  tokenizer: bpe
  data: files
  task: train
overrides:
- data.path=ids.jsonl
- tokenizer.vocab_size=16
- packer=bos_aligned
- seq_len=8
- trainer.batch_size=2
- trainer.steps=10
- trainer.save_every=4
- model.layers=1
- model.width=8
- model.heads=1
- model.kv_heads=1
- model.mlp_width=8
- optim.lr=0.05
- wandb.mode=disabled
