//! When pods do not reach the webhook: noticing that, holding them, and getting their owners to retry.

mod coverage;
pub mod hold;
mod retry;

pub use self::{coverage::*, retry::*};
