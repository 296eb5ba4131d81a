"""Environment settings for transformers and bitsandbytes. Call `configure_libraries` before importing them."""

import logging
import os
import sys
import warnings


def build_library_defaults() -> dict[str, str]:
    return {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        # Asynchronous loading prefetches many tensors, and holds them in full precision until they are quantized.
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        **({} if sys.stderr.isatty() else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}),
    }


def configure_libraries() -> None:
    # By default both download and run kernels from the Hub: transformers when it loads a model, and
    # bitsandbytes at import on some CPUs, if the `kernels` package is installed.
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Paged optimizers are not supported")
    for name, value in build_library_defaults().items():
        os.environ.setdefault(name, value)
