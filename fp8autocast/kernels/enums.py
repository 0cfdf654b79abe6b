"""Numbers that Python and csrc/kernels/api.h share. They are plain ints, which ops and compiled graphs can take."""

READY = -1  # in place of a producer's kind: the matrix is in FP8 already
MAX_PARTS = 4  # matrices that one cast stacks
MAX_NORM_WIDTH = 8192
MAX_NORM_GROUPS = 65535  # samples of a modulated norm
MAX_HEAD_WIDTH = 512
TILE, MX_BLOCK = 128, 32
FORWARD_SLOTS, BACKWARD_SLOTS, SLOT_WIDTH = 3, 2, 9


class ProducerKind:
    ROWS, COLUMNS, NORM, ACTIVATION, ACTIVATION_GRAD, GATHER, ROUTED_GRAD, STORED = range(8)


class ActivationKind:
    SILU, GELU, GELU_TANH, RELU, SQUARED_RELU = range(5)


class Policy:
    """Where a per-tensor scale comes from: the table, or the tensor itself."""

    GUARDED, UNGUARDED, CURRENT, CURRENT_POW2 = range(4)


class Granularity:
    """How many values share a scale. NONE marks an operand that is multiplied in high precision."""

    TENSOR, ROW, BLOCK_1X128, BLOCK_128X128, MX, NONE = range(6)


class Stacking:
    """Where an expert's part of each operand lies, for a[m, k] @ b[n, k].T."""

    B_BY_ROWS = 0  # a is [rows, k], b is [experts * n, k], and the result [rows, n]
    B_BY_COLUMNS = 1  # the same, with b as [n, experts * k]
    SUMMED_ROWS = 2  # a is [m, rows], b is [n, rows], and the result [experts, m, n]


class Stat:
    """The four float32 numbers that a per-tensor cast reports. The GEMM reads the first in place."""

    SCALE_INV, SCALE, AMAX, STATUS = range(4)


class Status:
    SKIPPED, CLEAN, FIRST, OVERFLOW, UNDERFLOW, NON_FINITE = range(6)


class Slot:
    """The columns of a scale table, which is float32 [layers, slots, SLOT_WIDTH].

    TARGET is fp8_max / 2**margin at the last update: zero while the scale is unset, negative if the scale came from
    elsewhere. AMAX gathers the casts since then. PEAK is the maximum over a calibration. The counters hold int32 bits.
    """

    SCALE, SCALE_INV, TARGET, AMAX, PEAK, CASTS, OVERFLOWS, UNDERFLOWS, NONFINITE = range(9)


class Role:
    """Which of a layer's slots: three in the forward table, and two in the backward table."""

    INPUT, WEIGHT, OUTPUT = range(3)
    GRAD_OUTPUT, WEIGHTED_GRAD = range(2)  # only experts use the second; see functional/grouped.py
