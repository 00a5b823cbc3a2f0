//! When pods do not reach the webhook: noticing that, holding them for a while, and getting their
//! owners to retry.

mod coverage;
pub mod hold;
mod relief;
mod retry;

pub use self::{coverage::*, relief::*, retry::*};
