"""Why a case was not checked. Code decides by the member; its text is what reports show. Imports no torch."""

import enum


class Reason(enum.StrEnum):
    # The CPU gives no sound answer to compare with.
    CPU_AT_FAULT = "the CPU is at fault"
    RESULT_TOO_LARGE = "the result is too large"
    ONLY_TARGET_RUNS_IT = "only the target can run it"
    ONLY_TARGET_TAKES_LAYOUT = "only the target takes this layout"
    SCRATCH_OUTPUTS = "its scratch outputs were made for the CPU"

    # The target has no data.
    SHAPE_NEEDS_VALUES = "the result's shape depends on values"
    ERROR_NEEDS_VALUES = "the CPU's error depends on values"

    # The target lacks something.
    NOT_IMPLEMENTED = "the target does not implement it"
    NO_GRADIENTS = "the target has no gradients"
    CANNOT_HOLD_ARGUMENTS = "the target cannot hold such arguments"
