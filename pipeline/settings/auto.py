"""Resolves `auto` for the size of a run and for its optimization, independently of the hardware."""

import math

from pipeline.settings.schema import ModelPreset, Settings

_REFERENCE_WIDTH = 256
_DEFAULT_BATCH_SIZE = 8
_MIN_STEPS_PER_EPOCH = 20
_MIN_EPOCHS, _MIN_STEPS = 3, 40
# The batch size grows only while the run retains at least this many steps.
_TARGET_FINETUNE_STEPS, _TARGET_PRETRAIN_STEPS = 500, 1000
_MAX_FINETUNE_BATCH_TOKENS = 8 * 16384  # two full micro-batches of a 7B model for each of eight GPUs
_TINY_SIZE, _TINY_BATCH_TOKENS, _MAX_BATCH_TOKENS = 4 * 256**2, 2048, 1 << 22
_LONG_RUN_STEPS = 10_000
_MIN_WEIGHT_DECAY, _MAX_WEIGHT_DECAY = 0.01, 0.1


def get_base_learning_rate(settings: Settings, pretraining_width: int | None = None) -> float:
    rates = settings.optim.auto_lr
    assert rates
    if width := settings.model.width if isinstance(settings.model, ModelPreset) else pretraining_width:
        return _round_significant(rates.scratch * (_REFERENCE_WIDTH / width) ** 0.5)
    return rates.adapter if settings.adapter else rates.full


def choose_learning_rate(settings: Settings, step_count: int, pretraining_width: int | None = None) -> float:
    """When training from scratch, the optimal learning rate scales approximately as step_count ** (-1/3)."""
    lr = get_base_learning_rate(settings, pretraining_width)
    is_long = isinstance(settings.model, ModelPreset) and step_count > _LONG_RUN_STEPS
    return _round_significant(lr * (_LONG_RUN_STEPS / step_count) ** (1 / 3)) if is_long else lr


def choose_weight_decay(settings: Settings, lr: float, step_count: int) -> float:
    """Keep the decay timescale, 1 / (lr × weight_decay) steps, at no less than a fifth of the run."""
    if _get_model_size(settings) <= _TINY_SIZE or step_count < _TARGET_PRETRAIN_STEPS:
        return _MIN_WEIGHT_DECAY
    return _round_significant(min(_MAX_WEIGHT_DECAY, max(_MIN_WEIGHT_DECAY, 5 / (lr * step_count))))


def choose_recipe(settings: Settings, is_causal_pretraining: bool) -> dict[str, str]:
    """The alternatives are compared only for small untied models, by benchmarks/recipe.py."""
    model, is_small = settings.model, _get_model_size(settings) <= _TINY_SIZE
    if is_causal_pretraining and is_small and isinstance(model, ModelPreset) and not model.tie_embeddings:
        return {"model.init": "mimetic", "optim.orthogonalization": "polar_express"}
    return {"model.init": "normal", "optim.orthogonalization": "newton_schulz"}


def choose_finetune_batch_size(rows_per_epoch: int, seq_len: int) -> int:
    min_size = min(_DEFAULT_BATCH_SIZE, max(1, rows_per_epoch // _MIN_STEPS_PER_EPOCH))
    max_size = min(_MAX_FINETUNE_BATCH_TOKENS // seq_len, rows_per_epoch // _TARGET_FINETUNE_STEPS)
    return max(min_size, _round_down_to_power_of_two(max_size))


def choose_pretrain_batch_size(settings: Settings, tokens_per_epoch: int, seq_len: int) -> int:
    """Scale the tokens per batch with the model size, limited by the corpus size."""
    if _get_model_size(settings) <= _TINY_SIZE:
        return _DEFAULT_BATCH_SIZE
    # The factor sqrt(2) turns rounding down into rounding to the nearest power of two.
    target_tokens = min(_MAX_BATCH_TOKENS, _TINY_BATCH_TOKENS * _get_model_size(settings) // _TINY_SIZE) * math.sqrt(2)
    batch_tokens = min(target_tokens, tokens_per_epoch / _TARGET_PRETRAIN_STEPS)
    return max(_DEFAULT_BATCH_SIZE, _round_down_to_power_of_two(batch_tokens / seq_len))


def choose_epoch_count(steps_per_epoch: int) -> int:
    return max(_MIN_EPOCHS, math.ceil(_MIN_STEPS / steps_per_epoch))


def _get_model_size(settings: Settings) -> int:
    """Return layers × width² for a preset; 0 for a pretrained model, which gets the minimum batch size and decay."""
    return settings.model.layers * settings.model.width**2 if isinstance(settings.model, ModelPreset) else 0


def _round_down_to_power_of_two(value: float) -> int:
    return 1 << max(1, int(value)).bit_length() - 1


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")
