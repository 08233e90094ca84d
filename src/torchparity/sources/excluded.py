"""Operators that are never run, and why."""

import enum
from fnmatch import fnmatchcase

from torchparity.calls.signature import family_of


class Exclusion(enum.StrEnum):
    SIDE_EFFECTS = "it has side effects"
    BOOKKEEPING = "it is autograd's or the compiler's bookkeeping, not a kernel"
    NOT_DENSE = "it needs sparse, nested or quantised tensors"
    ONE_VENDOR = "it belongs to one vendor's library"
    COMMUNICATION = "it is communication, not a kernel"


# torch's own namespaces besides ATen talk to other processes, read files, or serve its compilers.
_NAMESPACES = {
    Exclusion.COMMUNICATION: ("c10d", "_c10d", "_dtensor", "symm_mem"),
    Exclusion.BOOKKEEPING: ("profiler", "debugprims", "prim.", "inductor", "fsdp"),
}
_EXCLUDED = {
    Exclusion.SIDE_EFFECTS: "save from_file manual_seed _print _assert* _functional_assert* _test_* _foobar set_data "
    "backward _backward retain_grad requires_grad record_stream *pin_memory is_pinned",
    Exclusion.BOOKKEEPING: "_fw_primal* _make_dual* _unpack_dual _version "
    "_new_zeros_with_same_feature_meta _has_same_storage_numel _efficientzerotensor _is_zerotensor lift* is_leaf "
    "output_nr retains_grad is_inference data _lazy_clone _linalg_check_errors _debug_* _nnpack_available "
    "_fused_sdp_choice _propagate_xla_data sym_constrain_range* _make_dep_token set _autocast_to_*",
    Exclusion.NOT_DENSE: "*sparse* *nested* *_mkldnn to_dense* _to_dense *indices_copy "
    "indices _indices values* _values* c*_indices row_indices *coalesce* _nnz _dim[IV] dense_dim q_* qscheme "
    "int_repr dequantize quantize* _make_per_* sspaddmm smm hspmm",
    Exclusion.ONE_VENDOR: "*cudnn* *miopen* mps_* _mps_* *_mps fbgemm_* _cslt_* _cufft_* _triton_* _nnpack_*",
}


def exclusion(family: str) -> Exclusion | None:
    for reason, patterns in _EXCLUDED.items():
        if any(fnmatchcase(family, pattern) for pattern in patterns.split()):
            return reason
    return None


def why_never_run(op: str) -> Exclusion | None:
    if op.startswith("aten."):
        return exclusion(family_of(op))
    return next((reason for reason, namespaces in _NAMESPACES.items() if op.startswith(namespaces)), None)
