"""Why a case was not checked. Code decides by the member; its text is what reports show. Imports no torch.

A `{}` in the text stands for a detail, such as a dtype.
"""

import enum


class Reason(enum.StrEnum):
    # The CPU gives no sound answer to compare with.
    CPU_AT_FAULT = "the CPU is at fault"
    TRACING_AT_FAULT = "torch's tracing is at fault, before the compiler gets the graph"
    RESULT_TOO_LARGE = "the result is too large"
    ONLY_TARGET_RUNS_IT = "only the target can run it"
    ONLY_TARGET_TAKES_LAYOUT = "only the target takes this layout"
    SCRATCH_OUTPUTS = "its scratch outputs were made for the CPU"

    # The target differs from the CPU, legally, and nothing is left to compare.
    CPU_ACCEPTS_BY_ACCIDENT = "the CPU takes this invalid call by accident"
    ARGUMENTS_LEAVE_IT_OPEN = "its arguments leave the result open"
    ARGUMENTS_OUT_OF_RANGE = "its values are outside the operator's domain"
    OUTPUT_OVERLAPS = "its output overlaps another argument"
    NOT_FINITE = "its result for NaN or infinity is open"
    ROUNDING_DECIDES = "rounding or overflow alone decides the result"
    CHOICE_DECIDES = "a legal choice of order, pivots or signs decides the result"
    RANDOM = "its random numbers cannot be tested"

    # The target has no data.
    SHAPE_NEEDS_VALUES = "the result's shape depends on values"
    ERROR_NEEDS_VALUES = "the CPU's error depends on values"

    # The target lacks something.
    NOT_IMPLEMENTED = "the target does not implement it"
    NO_GRADIENTS = "the target has no gradients"
    CANNOT_HOLD_ARGUMENTS = "the target cannot hold such arguments"
    MISSING_DTYPE = "the target has no {}"
    REFUSED_DTYPE = "the operator refuses every call in {}"
    DEVICES_MAY_REFUSE = "the target refuses it, as CUDA does"
    NO_LOWERING = "the compiler has no lowering for it"
    COMPILER_OUT_OF_MEMORY = "the compiler ran out of the memory that it is allowed"
    INVALID_AT_THESE_SIZES = "the graph is not valid at these sizes"

    # Running it would only show again what is already reported, or cost too much.
    BROKEN_COPY = "copying such a tensor is broken"
    KNOWN_FATAL = "it matches a {} that was already found"
    FLUSHES = "the target flushes subnormal numbers to zero"
    RESTARTS_SPENT = "like others before it, it could end in a device-side assert, which costs a restart"
    KEPT_HANGING = "the cases before it kept hanging"
    TOO_SLOW = "it is too slow for --timeout on the CPU too"
    EARLIER_CALL_FATAL = "an earlier call was fatal"
    OUR_BUG = "torchparity itself failed on it"

    # A recorded or watched call can't be repeated.
    NEVER_RUN = "{}"
    NOT_RECORDED = "some calls were not recorded: {}"
    NO_SUCH_OPERATOR = "torch {} has no such operator"
    NOT_IMPORTED = "it is a custom operator that no --import defines"
    DAMAGED_RECORDING = "its recorded arguments are damaged, or don't fit this torch's schema"
    RECORDED_TOO_LARGE = "a recorded call holds more than {} GiB"
    RECORDED_REFUSED = "the CPU refuses a recorded call, or the values made up for it"
    FORWARD_UNKNOWN = "a recorded backward call needs values from a forward call that is not known"
    CPU_CANNOT_REPEAT = "the CPU cannot repeat it: {}"
    ONLY_SHAPES_COMPARED = "its values are random, so only shapes and dtypes were compared"
    TF32 = "TF32 is on"
    AFTER_A_FINDING = "it differs too"
    TARGET_NOT_LOADED = "the target did not load: {}"
    NOT_JUDGED = "it differs, and could not be judged: {}"

    # Part of a user's operator or function was left out.
    NO_SAMPLE_REQUIRES_GRAD = "gradients, since no tensor of a sample requires them"
    NO_FINITE_DIFFERENCES = "gradients that finite differences cannot decide, as in half precision or at special values"
    NO_FAKE_KERNEL = "the fake kernel, since it has none that runs"
    TOO_SLOW_AT_THIS_SIZE = "the function is too slow at this size"

    NO_PROGRAM = "no valid program could be grown"

    # Part of a user's model was left out.
    MODEL_UNSUPPORTED = "the target cannot take the model itself, so its operators ran as a program ({})"
    DROPOUT_OFF = "dropout, which was off on both sides since each target draws its own masks"
    DEPENDS_ON_RANDOM = "whatever depends on the model's random numbers, and dropout, which was off"
    GRAD_MODE_OFF = "gradients, since grad mode is off"
    OUTPUTS_OPEN = "{} of its outputs and gradients, which rounding, an open element or the plan alone decides"
