//! The decisions of the Rebalancer, the StatefulGrid and the ConfigSync, and what they share: the
//! [`hook`] and the [`drain`].

pub mod config;
pub mod drain;
pub mod grid;
pub mod handover;
pub mod hook;
pub mod rebalance;
pub mod used_hooks;
pub mod validate;
