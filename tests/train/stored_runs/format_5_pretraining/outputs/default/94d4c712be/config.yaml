seq_len: 32
start_from: null
seed: 0
run_dir: outputs/default/94d4c712be
cache_dir: outputs/cache
task:
  _target_: pipeline.tasks.train.run
data:
  shuffle: true
  validation: auto
  dedup: none
  _target_: pipeline.sources.files.Files
  path: corpus.jsonl
  format: null
  column: null
  document: null
  encoding: utf-8
  quotes: true
  limit: null
  max_tokens: null
  skip_bad: false
  max_record_size: 300MB
tokenizer:
  _target_: pipeline.tokenizer.training.bpe.ByteLevelBpeTrainer
  vocab_size: 300
  min_frequency: 2
  special_tokens:
  - <|bos|>
  - <|eos|>
  - <|pad|>
  memory: auto
  sample: null
  sample_seed: 0
packer:
  _target_: pipeline.data.packers.stream.Stream
  isolate: false
model:
  layers: 1
  width: 8
  heads: 1
  kv_heads: 1
  mlp_width: 16
  seq_len: 256
  context: 2048
  tie_embeddings: false
  init: mimetic
  trust_remote_code: false
adapter:
  kind: none
optim:
  _target_: pipeline.train.muon.Muon
  lr: 0.0453
  auto_lr:
    scratch: 0.008
    adapter: 0.0005
    full: 3.0e-05
  orthogonalization: polar_express
  momentum: 0.9
  betas:
  - 0.8
  - 0.95
  eps: 1.0e-10
  weight_decay: 0.01
trainer:
  objective: pretrain
  batch_size: 8
  steps: 30
  epochs: 1
  overlong: split
  warmup: 0.03
  decay: 0.6
  clip: 1.0
  precision: auto
  device: auto
  memory: null
  micro_batch_size: auto
  compile: auto
  deterministic: true
  save_every: auto
  keep_checkpoints: 1
  eval_every: auto
  eval_tokens: 131072
  time_limit: null
  profile: null
evaluate:
  tasks: null
  shots: null
  limit: null
  max_tokens: 256
  definitions: null
  rank_by: null
  metrics: exact_match
  chat_template: auto
reward:
  functions: null
  weights: null
  timeout: null
launch:
  processes: auto
  machines: 1
  machine_rank: 0
  address: 127.0.0.1
  port: null
  sharding: none
  timeout: 30m
  cluster: local
  ray_address: null
  workers: auto
wandb:
  mode: disabled
  project: pipeline
  entity: null
  group: null
choices:
  experiment: null
  trainer: pretrain
  optim: muon
  adapter: none
  model: tiny
  packer: stream
  tokenizer: bpe
  data: files
  task: train
overrides:
- tokenizer.vocab_size=300
- seq_len=32
- model.layers=1
- model.width=8
- model.heads=1
- model.kv_heads=1
- model.mlp_width=16
- trainer.steps=30
- trainer.keep_checkpoints=1
- wandb.mode=disabled
- data.path=corpus.jsonl
sweep: null
sweep_job: null
# written by pipeline 494dcf6e64cd009b
