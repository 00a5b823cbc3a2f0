//! What happens while pods do not reach the webhook.
//!
//! The chart's admission policies hold a target's pod that the webhook did not see. These modules
//! are our side of that, and `docs/architecture.md` says why each is needed.
//!
//! | Module | Decides |
//! |---|---|
//! | [`label`] | Which pods the webhook labels although no spread places them |
//! | [`role`] | What the Role says from which an admission policy reads a namespace's targets |
//! | `probes`, `coverage` | Whether there is an outage, and which namespaces admission skips |
//! | `switches` | When the hold is lifted, and when a webhook that hangs is no longer called |
//! | `retry` | When an owner whose pods were held is made to try again |

mod coverage;
pub mod label;
mod probes;
mod retry;
pub mod role;
mod switches;

pub use self::{coverage::*, probes::*, retry::*, switches::*};
