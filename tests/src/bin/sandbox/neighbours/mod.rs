//! Our processes beside the real programs that share a cluster with them.

pub mod argo_cd;
mod git_ops;
pub mod hpa;
