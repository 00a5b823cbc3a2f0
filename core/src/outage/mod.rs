//! When pods do not reach the webhook: noticing that, holding them, and getting their owners to retry.

pub mod coverage;
pub mod hold;
pub mod retry;
