defaults:
  - adamw_8bit

_target_: bitsandbytes.optim.PagedAdamW32bit
