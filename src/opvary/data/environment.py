"""What a run may store of the environment. Runs get published, and any variable may hold a secret."""

import os
from collections.abc import Mapping

NOT_STORED = "(value not stored)"
VARIABLE = "env:"  # in `Result.reads`, this starts the name of an environment variable
ALL_VARIABLES = f"{VARIABLE}*"  # the kernel listed the environment, or passed it on to another process

# tt-metal's and ttnn's own settings whose values are switches, numbers or local paths.
# Those that hold a command or a network address are left out on purpose.
_KNOWN_SETTINGS = frozenset(
    """
    TTNN_CONFIG_OVERRIDES TTNN_CONFIG_PATH TT_LOGGER_LEVEL TT_LOGGER_TYPES TT_MESH_GRAPH_DESC_PATH
    TT_MESH_HOST_RANK TT_MESH_ID TT_METAL_CACHE TT_METAL_CLEAR_DRAM TT_METAL_CLEAR_L1
    TT_METAL_CORE_GRID_OVERRIDE_TODEPRECATE TT_METAL_CQ_SIZE_OVERRIDE TT_METAL_DEVICE_PROFILER
    TT_METAL_DISABLE_DMA_OPS TT_METAL_DISABLE_MULTI_AERISC TT_METAL_DISABLE_PRECOMPILED_FW
    TT_METAL_DISABLE_RELAXED_MEM_ORDERING TT_METAL_DISABLE_SFPLOADMACRO TT_METAL_DPRINT_CHIPS
    TT_METAL_DPRINT_CORES TT_METAL_DPRINT_RISCVS TT_METAL_ENABLE_GATHERING
    TT_METAL_ENABLE_HW_CACHE_INVALIDATION TT_METAL_FORCE_JIT_COMPILE TT_METAL_FORCE_REINIT TT_METAL_HOME
    TT_METAL_INSPECTOR TT_METAL_INSPECTOR_RPC TT_METAL_KERNELS_EARLY_RETURN TT_METAL_KERNEL_PATH
    TT_METAL_LIGHTWEIGHT_KERNEL_ASSERTS TT_METAL_LLK_ASSERTS TT_METAL_LLK_SANITIZER TT_METAL_LOGGER_LEVEL
    TT_METAL_LOGGER_TYPES TT_METAL_MOCK_CLUSTER_DESC_PATH TT_METAL_NULL_KERNELS
    TT_METAL_OPERATION_TIMEOUT_SECONDS TT_METAL_RISCV_DEBUG_INFO TT_METAL_RUNTIME_ROOT TT_METAL_SIMULATOR
    TT_METAL_SKIP_LOADING_FW TT_METAL_SLOW_DISPATCH_MODE TT_METAL_VALIDATE_PROGRAM_BINARIES
    TT_METAL_VISIBLE_DEVICES TT_METAL_WATCHER TT_METAL_WATCHER_APPEND TT_METAL_WATCHER_DEBUG_DELAY
    TT_METAL_WATCHER_DUMP_ALL TT_METAL_WATCHER_NOINLINE TT_METAL_ZERO_INIT_ENABLE TT_VISIBLE_DEVICES
    """.split()  # noqa: SIM905
)


def tt_variables() -> dict[str, str]:
    """Return the variables of this process that tt-metal or ttnn may read."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(("TT_", "TTNN_"))}


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Keep the values of known settings, and only the names of other variables."""
    return {name: value if name in _KNOWN_SETTINGS else NOT_STORED for name, value in variables.items()}
