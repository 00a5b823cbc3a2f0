//! Which units a grid has, what each is made of, and how it shrinks and updates.
//!
//! One reconcile has four parts:
//!
//! 1. The controller reads the [`Inventory`], and makes a [`GridSnapshot`] of it.
//! 2. [`step`] decides whose turn it is to update, and returns a [`UnitPlan`] for each unit.
//! 3. The controller carries out each plan, side by side with the others.
//! 4. [`conclude`] turns the units' outcomes into the status and its `Ready` condition.

mod api;
mod budget;
mod child;
pub mod claims;
mod draining;
mod goals;
mod inventory;
mod members;
mod plan;
mod render;
mod report;
mod resize;
mod status;
mod step;
#[cfg(test)]
mod testing;
mod turns;
mod unit;
mod validation;

pub use self::{
    api::*,
    budget::{evicting_updates, is_budgeted},
    child::{Child, ChildKind, MANAGER},
    draining::{Advance, DrainPlan, DrainStep, Removal},
    goals::{UnitGoal, unit_goals, wanted_units},
    inventory::Inventory,
    members::{UnitMembers, never_started, stand_in},
    plan::{UnitEnd, UnitPlan, UnitStep},
    render::{Blueprint, headless_name, set_name},
    report::UnitProgress,
    resize::{ReplaceStep, Resize},
    status::{Conclusion, GridReason, UnitOutcome, conclude},
    step::{GridPlan, GridSnapshot, step},
    unit::{Set, UnitSnapshot},
};
