"""The CPU engine's block sizes, thresholds and cost constants.

They affect speed, memory and the order of summation, so a change may alter the last bits of fast
results and of training. Exact results do not depend on them.
"""

from typing import NamedTuple

# Memory

CACHE_LINE_BYTES = 64
HUGE_PAGE_BYTES = 2 << 20
SLAB_BYTES = 16 << 20
# The idle plans that are cached for each thread, and their memory apart from the newest plan's.
MAX_CACHED_PLANS = 4
MAX_CACHED_PLAN_BYTES = 256 << 20

# Threads

# Waking a thread, or waiting at a barrier, is worthwhile only for more MACs than these.
MIN_PARALLEL_MACS = 20_000_000
MIN_BARRIER_MACS = 15_000_000
# OpenBLAS computes a smaller product on the calling thread.
MIN_BLAS_PARALLEL_MACS = 1 << 18
# Threads that divide a single image's layers meet at a barrier after each, and gain nothing
# beyond this count.
MAX_DEFAULT_SINGLE_IMAGE_THREADS = 4
# NumPy holds the GIL during a call with fewer outputs.
GIL_RELEASE_MIN_OUTPUTS = 500

# Matrix products

# On these architectures, OpenBLAS multiplies without packing its operands up to this M·N·K.
SMALL_GEMM_ARCHITECTURES = ("SkylakeX", "Cooperlake", "SapphireRapids")
SMALL_GEMM_MAX_MACS = 1_000_000
# With a transposed right operand, it does so only within these limits.
SMALL_GEMM_NT_MAX_OUTPUTS = 1200
SMALL_GEMM_NT_MAX_ROWS = 48
# A panel's row is a multiple of this size.
PANEL_BYTES = 256
SIMD_WIDTH = 16

# Convolutions. A chunk is just large enough that each call takes far longer than its overhead.

# Direct convolution computes the products of at most this many taps at a time.
MAX_TAP_COUNT = 49
# A band may always have this many rows, so that its halo is a small fraction of it.
BAND_ROWS = 16
# The pixels of one band of `Convolver`.
CONVOLVER_PIXELS = 8192
# The pixels and the scratch memory of one chunk of `conv2d`.
CONV_PIXELS = 8192
CONV_BYTES = 2 << 20
# The costs in MACs with which `row_winograd` is compared to direct convolution: of one
# elementwise pass over a value, and of transforming one column of a tile.
PASS_MACS = 10
ROW_TRANSFORM_MACS = 90
ROW_WINOGRAD_MIN_COLUMNS = 28

# Blocks

# The band sizes among which a block's schedule chooses.
BAND_PIXELS = (1024, 2048, 4096, 8192, 16384)
# The pixels that one call transposes from NHWC, and the values that one call transforms.
TRANSPOSE_PIXELS = 512
TRANSFORM_VALUES = 16_384
# A sample that needs more values than this on the tiled path uses direct convolution.
MAX_TILED_VALUES = 1 << 30
# The output channels that a group of layers may compute in one product.
MAX_GROUP_CHANNELS = 96
# A one-off job of fewer MACs is too short for Winograd's speed to matter.
SMALL_JOB_MACS = 1_000_000_000
# On fewer pixels, transforming the kernels would cost a one-off job more than it saves.
SMALL_JOB_PIXELS = 4096
# The pixels that are recomputed together when the accuracy guard rejects a sample.
FALLBACK_CHUNK_PIXELS = 4096
# For one chunk of the exact path, the values that a layer adds, and the values of all features.
EXACT_CHUNK_VALUES = 98_304
EXACT_FEATURE_VALUES = 1 << 21
# Above this fraction of ambiguous sums, recomputing all sums is faster than gathering those.
MAX_AMBIGUOUS_FRACTION = 0.1
INT8_CHUNK_VALUES = 1 << 18

# Networks

# The pixels of one chunk of a block, in inference and in training.
NETWORK_PIXELS = 4096
TRAINING_CHUNK_PIXELS = 4096
# The last block's pixels in one group of images, which is one thread's task.
GROUP_PIXELS = 2048
# For each thread, the first block's pixels and the images in a preferred batch.
BATCH_PIXELS = 1 << 15
MAX_BATCH_IMAGES = 32
# On up to this many pixels, threads pipeline groups of this many layers instead of using bands.
LOOKAHEAD_MAX_PIXELS = 400
LOOKAHEAD_LAYER_COUNT = 2

# The cost model of `block/costs.py`


class PathCosts(NamedTuple):
    """The nanoseconds that depend on the path through a block."""

    load: float  # For each input value.
    compute: float  # For each value of a layer's elementwise passes.
    spill: float  # For each such value, in addition, if the layer's scratch misses the L2 cache.
    call: float  # For each NumPy call.


class Costs(NamedTuple):
    """Nanoseconds on one family of BLAS kernels."""

    direct: PathCosts
    tiled: PathCosts
    mac: float
    weight_read: float  # For each weight that a product reads.
    memory_read: float  # For each value that a product reads from beyond the caches.
    contention: float  # For each call and each other thread that competes for the GIL.
    barrier: float
    thread_wakeup: float


# benchmarks/fit_costs.py fits these to random shapes, each under several schedules. Only the
# ratios matter, and the cache sizes act as soft limits, so they also suit other processors.
SMALL_GEMM_COSTS = Costs(
    direct=PathCosts(load=2.0, compute=0.02, spill=0.36, call=2400),
    tiled=PathCosts(load=4.2, compute=2.5, spill=4.7, call=2000),
    mac=0.011,
    weight_read=0.37,
    memory_read=0.34,
    contention=8400,
    barrier=1e5,
    thread_wakeup=4e5,
)
DEFAULT_COSTS = Costs(
    direct=PathCosts(load=1.75, compute=0.2, spill=0.25, call=2300),
    tiled=PathCosts(load=4.8, compute=5.5, spill=2.5, call=3800),
    mac=0.021,
    weight_read=0.49,
    memory_read=0.48,
    contention=4200,
    barrier=5e4,
    thread_wakeup=3e5,
)
L2_CACHE_VALUES = 1 << 19
L3_CACHE_VALUES = 1 << 23
