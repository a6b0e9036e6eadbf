//! The CUDA and NCCL back end.
