"""Why a case was not checked. Code decides by the member; its text is what reports show. Imports no torch."""

import enum


class Reason(enum.StrEnum):
    # The CPU gives no sound answer to compare with.
    CPU_AT_FAULT = "the CPU is at fault"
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
